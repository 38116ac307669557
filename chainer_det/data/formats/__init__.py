"""One reader for each annotation format. Readers only read; `cleaning.py` judges."""
