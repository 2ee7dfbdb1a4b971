"""Dressing a person in a top, with the networks that warp its photo onto them."""
