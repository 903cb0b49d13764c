"""Whether a merge pays.

`stock` and `blocks` count a kernel's work, `fusecheck.costs` turns that into microseconds, and
`merges` decides by them. Nothing is timed, so a described GPU decides as the real one does.
"""
