"""Why a graph copies a whole tensor."""

from .launch import Launch
from .model import Graph


def why_copied(graph: Graph, launch: Launch) -> str | None:
    """Why a kernel that only copies is there, or None if its ops do not tell."""
    own = set(launch.computes)
    takers = {at for at, op in enumerate(graph.dataflow) if not own.isdisjoint(op.inputs)}
    calls = [x for x in graph.launches if not x.is_kernel and not takers.isdisjoint(x.computes)]
    if launch.ops == ["copy_"]:
        return "a result is copied into an input, and not written there in the first place"
    if not calls:
        return None
    after = {at for at, op in enumerate(graph.dataflow) if takers.intersection(op.inputs)}
    if any("copy_" in graph.dataflow[at].names for at in after | takers):
        return (
            f"{calls[0].ops[0]} writes to a copy of its argument, and not in place, as happens "
            "where arguments share a storage or the old value is still needed"
        )
    return f"{calls[0].ops[0]} needs its argument in another layout, or in a buffer of its own"
