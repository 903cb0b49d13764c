"""Defects in the order of kernels and collectives."""
