"""Fixes that give one of Inductor's kernels another tiling, and merge nothing."""
