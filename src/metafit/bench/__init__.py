"""Timing a bundle, alone, beside other bundles, or beside what a user would otherwise run."""
