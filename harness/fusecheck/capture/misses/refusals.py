"""The last reason from `WhyNoFuse` for each pair. Asking `can_fuse` again can reorder loops."""

from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor.scheduler import WhyNoFuse

from ...common.patches import Patches


class RefusalLog:
    def __init__(self, patches: Patches) -> None:
        self._last: dict[frozenset[str], tuple[str, tuple[Any, ...]]] = {}
        patches.wrap(WhyNoFuse, "__init__", self._asked)
        patches.wrap(WhyNoFuse, "__call__", self._refused)

    def _asked(self, stock: Callable[..., None], why: Any, *args: Any, **kwargs: Any) -> None:
        stock(why, *args, **kwargs)
        self._last.setdefault(_pair(why), ("", ()))

    def _refused(self, stock: Callable[..., None], why: Any, reason: str, *args: Any) -> None:
        stock(why, reason, *args)
        if "must go before" not in reason:  # `can_fuse` was called with the pair reversed.
            self._last[_pair(why)] = reason, args

    def between(self, first: Any, second: Any) -> str | None:
        """Inductor's last reason not to fuse the nodes that hold these two, or None."""
        for one in _holders(first):
            for other in _holders(second):
                if said := self._last.get(frozenset((one, other))):
                    return said[0] % said[1] if said[1] else said[0]
        return None

    def clear(self) -> None:
        self._last.clear()


def _pair(why: Any) -> frozenset[str]:
    if hasattr(why, "name1"):
        return frozenset((why.name1, why.name2))
    return frozenset((why.node1.get_name(), why.node2.get_name()))


def _holders(node: Any) -> Iterator[str]:
    holder = node.scheduler.name_to_fused_node.get(node.get_name(), node)
    yield holder.get_name()
    if holder.is_foreach():  # A combo kernel is put together only after fusion.
        yield from (part.get_name() for part in holder.snodes if node in part.get_nodes())
