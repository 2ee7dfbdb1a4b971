"""Folders of photos, the layouts of public data sets, and pairs files."""
