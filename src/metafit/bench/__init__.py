"""Timing a bundle, alone or beside what a user would otherwise run."""
