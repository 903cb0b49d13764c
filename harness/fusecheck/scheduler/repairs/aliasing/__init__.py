"""Defects in what shares memory with what, and in what is written in place."""
