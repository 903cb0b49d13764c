"""Fixes that lower an op in their own way."""
