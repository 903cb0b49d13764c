"""Making one of the scheduler's nodes wait for another, with no data between them."""

import dataclasses

from torch._inductor.dependencies import WeakDep

from ...compat.protocols import Snode

_FIELDS = {field.name for field in dataclasses.fields(WeakDep)}
_ORDER_ONLY = {"is_fake": True} if "is_fake" in _FIELDS else {}


def run_after(node: Snode, earlier: Snode) -> None:
    if earlier.get_outputs() and node.get_outputs():
        first, own = (x.get_outputs()[0].get_name() for x in (earlier, node))
        node.add_fake_dep(WeakDep(first, mutating_buf=own, **_ORDER_ONLY))
