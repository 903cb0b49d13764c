"""Workloads for other projects' engines. Each needs its engine installed."""
