"""The host's steps around a bundle's networks: prepare each photo, run, finish. No PyTorch."""
