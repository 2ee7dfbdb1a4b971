"""CUDA kernels, their launcher, and the TensorRT and PyTorch ops over it."""
