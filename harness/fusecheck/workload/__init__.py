"""What a workload receives and returns, and the job that takes it to a rank. It needs no torch."""

from .case import Case, Env, Workload, build, size_parameters
from .reference import WorkloadRef

__all__ = ["Case", "Env", "Workload", "WorkloadRef", "build", "size_parameters"]
