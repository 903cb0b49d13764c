"""One job on one rank, and what must be set up around the workload."""
