"""Which launches use which buffers, and which must run before which."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor.dependencies import WeakDep

from ..schedule import ScheduledLaunch, runs_subgraphs


@dataclass(frozen=True)
class Use:
    """One read or write."""

    launch: int
    node: Any
    dep: Any
    writes: bool


class Dependencies:
    def __init__(self, steps: Sequence[ScheduledLaunch]) -> None:
        self.steps = steps
        self.pairs: dict[tuple[int, int], list[tuple[Use, Use]]] = {}
        """For a producer and a consumer, each write with a read of it."""
        self.readers: dict[tuple[Any, str], dict[int, list[Use]]] = {}
        self.ordered: set[tuple[int, int]] = set()
        """Launches of which the later overwrites what the earlier has used."""
        self._launch_of: dict[Any, int] = {}
        self._parents: list[set[int]] = []
        # As bit sets: the launches that each one waits for, and those it waits for through a call.
        self._ancestors: list[int] = []
        self._ancestors_via_call: list[int] = []
        for position, step in enumerate(steps):
            if (
                step.nodes and step.nodes[0] in self._launch_of
            ):  # A subgraph that is launched again.
                step = dataclasses.replace(step, nodes=[])
            self._launch_of.update(dict.fromkeys(step.nodes, position))
            self._add(position, step)

    def is_call(self, launch: int) -> bool:
        return self.steps[launch].kind in ("extern", "collective")

    def between(self, first: int, last: int) -> int | None:
        """A launch that must run after `first` and before `last`: a call, if there is one."""
        through = [p for p in self._parents[last] if self._ancestors[p] >> first & 1]
        while through:
            if calls := [p for p in through if self.is_call(p)]:
                return max(calls)
            deeper = [p for p in through if self._ancestors_via_call[p] >> first & 1]
            if not deeper:
                return max(through)
            through = [p for p in self._parents[max(deeper)] if self._ancestors[p] >> first & 1]
        return None

    def _add(self, position: int, step: ScheduledLaunch) -> None:
        parents: set[int] = set()
        if step.finishes is not None:
            parents.add(
                next(i for i in reversed(range(position)) if self.steps[i] is step.finishes)
            )
        for node in step.nodes:
            for dep in node.read_writes.reads:
                writes = list(self._writes(node.scheduler, dep.name))
                if any(write.launch == position for write in writes):
                    continue
                if any(self.steps[write.launch] is step.finishes for write in writes):
                    continue
                parents.update(write.launch for write in writes)
                if isinstance(dep, WeakDep):
                    self.ordered.update((write.launch, position) for write in writes)
                    continue
                read = Use(position, node, dep, False)
                readers = self.readers.setdefault((node.scheduler, dep.name), {})
                readers.setdefault(position, []).append(read)
                for write in writes:
                    self.pairs.setdefault((write.launch, position), []).append((write, read))
        ancestors = via_call = 0
        for parent in parents:
            ancestors |= self._ancestors[parent] | 1 << parent
            via_call |= (
                self._ancestors[parent]
                if self.is_call(parent)
                else self._ancestors_via_call[parent]
            )
        self._parents.append(parents)
        self._ancestors.append(ancestors)
        self._ancestors_via_call.append(via_call)

    def _writes(self, scheduler: Any, name: str) -> Iterator[Use]:
        """Yield a buffer's writes, looking through what launches nothing, as a wait does."""
        node = getattr(scheduler.name_to_buf.get(name), "defining_op", None)
        if node is None or runs_subgraphs(node.node):
            return
        if node in self._launch_of:
            deps = list(node.read_writes.writes)
            dep = next((dep for dep in deps if dep.name == name), deps[0] if deps else None)
            yield Use(self._launch_of[node], node, dep, True)
            return
        for dep in node.read_writes.reads:
            if dep.name != name and not isinstance(dep, WeakDep):
                yield from self._writes(scheduler, dep.name)
