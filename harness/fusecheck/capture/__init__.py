"""From Inductor's hooks to the graphs of a Plan. Importing this imports torch."""

from .recorder import Recorder

__all__ = ["Recorder"]
