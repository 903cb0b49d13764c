"""Errors, files, settings and text, which every other package may use."""

__version__ = "0.1.0"
