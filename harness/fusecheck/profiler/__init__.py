"""Reading `torch.profiler`'s traces, and setting them beside a Plan."""
