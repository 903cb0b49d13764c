"""The fixed scheduler. It runs in production, so it imports nothing from the rest of fusecheck."""

from .activation import fixed_scheduler
from .failures import FixFailed

__all__ = ["FixFailed", "fixed_scheduler"]
