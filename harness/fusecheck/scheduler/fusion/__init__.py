"""Fixes that merge Inductor's kernels into block kernels, after it has fused all that it can."""
