"""The machine: ranks, devices, threads, signals and random streams."""
