"""The Plan: what Inductor generated on each rank, as plain data that needs no torch."""

from .launch import Launch
from .model import Access, Eager, Graph, Missed, Op, RankPlan, Totals
from .plan import Plan

__all__ = ["Access", "Eager", "Graph", "Launch", "Missed", "Op", "Plan", "RankPlan", "Totals"]
