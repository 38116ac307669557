"""From a path in a config to dataset nodes: which format lies there, and with which splits."""
