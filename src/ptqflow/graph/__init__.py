"""Loading, reading and editing ONNX graphs."""
