"""The PyTorch networks and checkpoint reading."""
