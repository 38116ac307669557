"""From a checked config to objects. Read `trainer.py` first."""
