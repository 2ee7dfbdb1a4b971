"""Exact rewrites: each edits a model, leaves its outputs as they were, and counts its matches."""
