"""PyTorch to ONNX: tracing, graph rewrites, FP16 and the cut into stages."""
