"""Building a checked bundle from a checkpoint: export, calibration and engines, in order."""
