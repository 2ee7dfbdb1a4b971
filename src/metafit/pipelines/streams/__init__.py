"""Dressing one person in the frames of a video."""
