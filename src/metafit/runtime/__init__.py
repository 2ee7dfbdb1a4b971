"""Running a bundle, without PyTorch."""
