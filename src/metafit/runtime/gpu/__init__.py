"""The GPU back ends. Only the modules named after a library need more than the CUDA driver."""
