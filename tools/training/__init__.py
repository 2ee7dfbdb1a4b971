"""The recipe for the built-in model."""
