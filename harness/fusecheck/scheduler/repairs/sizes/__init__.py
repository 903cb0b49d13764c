"""Defects in the handling of symbolic sizes, indices and numbers."""
