"""Making one of the scheduler's nodes wait for another, with no data between them."""

import dataclasses
from typing import Any

from torch._inductor.dependencies import WeakDep

_FIELDS = {field.name for field in dataclasses.fields(WeakDep)}
_ORDER_ONLY = {"is_fake": True} if "is_fake" in _FIELDS else {}


def run_after(node: Any, earlier: Any) -> None:
    if earlier.get_outputs() and node.get_outputs():
        first, own = (x.get_outputs()[0].get_name() for x in (earlier, node))
        node.add_fake_dep(WeakDep(first, mutating_buf=own, **_ORDER_ONLY))
