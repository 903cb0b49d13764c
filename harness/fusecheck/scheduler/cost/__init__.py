"""One model of a kernel's time, for Inductor's kernels and for block kernels.

`stock` and `blocks` count a kernel's `Work`, `model` turns that into microseconds, and `merges`
decides by them. Nothing is timed, so a described GPU decides as the real one does.
"""
