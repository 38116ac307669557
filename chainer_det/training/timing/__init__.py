"""Decides when things happen: the run's time, triggers, stopping and schedules."""
