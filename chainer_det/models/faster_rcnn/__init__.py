"""Faster R-CNN, on one feature map (VGG16) or on a pyramid."""
