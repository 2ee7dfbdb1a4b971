"""Comparing a bundle with the PyTorch network that it was built from, or with real photos."""
