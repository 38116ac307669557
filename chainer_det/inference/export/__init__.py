"""Export to ONNX: the networks are traced, and the steps around them are written out."""
