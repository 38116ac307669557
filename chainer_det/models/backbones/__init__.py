"""A backbone maps mean-subtracted RGB images to a list of feature maps, finest first."""
