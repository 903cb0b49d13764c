"""Running the code of a described GPU on the CPU, with its kernels in Triton's interpreter."""


class CannotInterpret(Exception):
    """The workload needs something that only a GPU has. This is no verdict on its code."""
