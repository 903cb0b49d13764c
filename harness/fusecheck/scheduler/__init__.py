"""The fixed scheduler. It runs in production, so it imports nothing from the rest of fusecheck."""

from .activation import fixed_scheduler

__all__ = ["fixed_scheduler"]
