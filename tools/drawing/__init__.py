"""Seeded pictures of figures and garments, for which the right try-on is known."""
