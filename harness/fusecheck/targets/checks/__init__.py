"""Checks of what was compiled: against eager, of its memory, and by Triton's compiler."""
