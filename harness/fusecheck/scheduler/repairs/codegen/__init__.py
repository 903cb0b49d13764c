"""Defects in the code of combo, foreach and mix-order kernels."""
