"""Defines the models and their train chains."""
