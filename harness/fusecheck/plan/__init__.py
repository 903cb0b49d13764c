"""The Plan: what Inductor generated on each rank, as plain data that needs no torch."""

from .launch import CALL_KINDS, KERNEL_KINDS, Launch
from .model import Access, Eager, Graph, Missed, Op, RankPlan, Totals
from .plan import FORMAT, Plan, rank_from_json

__all__ = ["Access", "Eager", "Graph", "Launch", "Missed", "Op", "Plan", "RankPlan", "Totals"]
__all__ += ["CALL_KINDS", "FORMAT", "KERNEL_KINDS", "rank_from_json"]
