"""A backbone is a network that turns images into feature maps."""
