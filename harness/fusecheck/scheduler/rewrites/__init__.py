"""Fixes that rewrite the FX graph before Inductor lowers it."""
