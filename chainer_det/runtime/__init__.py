"""Deals with the machine: ranks, devices, threads, signals and random streams."""
