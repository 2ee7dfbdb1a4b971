"""Virtual try-on, deployed."""
