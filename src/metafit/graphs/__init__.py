"""ONNX graphs: reading and editing them, and running them node by node in PyTorch."""
