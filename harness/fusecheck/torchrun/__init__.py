"""Running jobs in the ranks that the user started with torchrun."""
