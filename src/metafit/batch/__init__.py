"""Many try-ons in one run: which pairs, in what order, and where the pictures go."""
