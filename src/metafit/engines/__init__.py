"""ONNX to the form that a target executes."""
