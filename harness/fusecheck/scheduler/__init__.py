"""The fixed scheduler. It runs in production, so it imports only `common` and `costs` of ours."""

from .activation import fixed_scheduler
from .failures import FixFailed

__all__ = ["FixFailed", "fixed_scheduler"]
