"""Why launches were not fused. It only reads the scheduler's final state and what it has said."""

from .finder import find_misses
from .refusals import RefusalLog

__all__ = ["RefusalLog", "find_misses"]
