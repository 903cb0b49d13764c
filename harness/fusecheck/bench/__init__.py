"""Timing a workload under eager, stock and fixed, beside a copy of its bytes."""
