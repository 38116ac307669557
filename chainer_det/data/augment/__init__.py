"""Box-aware augmentations."""
