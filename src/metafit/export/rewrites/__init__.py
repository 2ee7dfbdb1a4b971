"""Exact rewrites: each edits a model in place and leaves its outputs as they were."""
