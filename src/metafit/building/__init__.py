"""Checkpoint to a bundle that has proved itself: export, calibration and engines, in order."""
