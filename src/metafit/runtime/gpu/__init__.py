"""The GPU back ends. Only `tensorrt` and `onnxruntime_cuda` need more than the CUDA driver."""
