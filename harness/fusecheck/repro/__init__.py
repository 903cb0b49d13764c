"""Short scripts that need only torch, and show a missed fusion, a crash or a wrong result."""
