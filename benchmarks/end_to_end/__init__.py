"""Every feature through every way in, from files to files."""
