"""Building TensorRT engines from ONNX stages."""
