"""The programs that speed.py times, one module for each contender."""
