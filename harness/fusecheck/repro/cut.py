"""A part of a listed graph, and the smaller parts that can be made of it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..plan.listing import INPUT, OUTPUT, Listing


@dataclass(frozen=True)
class Cut:
    """Whatever its ops use from outside becomes an input of the script."""

    listing: Listing = field(compare=False, repr=False)
    allowed: frozenset[int]
    ends: frozenset[int]
    """The ops that are returned, or kept for their effect. Only what they need is left."""
    skipped: frozenset[int] = frozenset()
    """Each of these is replaced by its operand of the same shape and dtype."""
    options: tuple[str, ...] = ()
    checks: tuple[int, ...] = ()
    has_gradients: bool = True
    integers: str = "zeros"
    """How inputs of integers are filled: with `zeros`, `distinct` numbers, or `bits`."""

    @classmethod
    def of(cls, listing: Listing, nodes: Iterable[int], returned: Collection[int] = ()) -> "Cut":
        """The cut of `nodes`.

        It returns what it does not use, and what the rest of the graph loads.
        """
        allowed = frozenset(x for x in nodes if listing.nodes[x].op not in (INPUT, OUTPUT))
        used, leaving = set[int](), set(returned)
        for position, node in reversed([*enumerate(listing.nodes)]):
            if position in allowed:
                used.update(node.operands)
            # An op with no buffer is computed again by each kernel that needs it.
            if position not in allowed or (position in leaving and not node.is_stored):
                leaving.update(node.operands)
        ends = frozenset(
            x
            for x in allowed
            if x not in used
            or x in returned
            or listing.nodes[x].writes
            or listing.nodes[x].binds
            or (x in leaving and listing.nodes[x].is_stored)
        )
        checks = tuple(range(len(listing.checks)))
        return cls(listing, allowed, ends, options=tuple(listing.options), checks=checks)

    def resolved(self, position: int) -> int:
        while position in self.skipped:
            position = self._alike_operands(position)[0]
        return position

    @cached_property
    def kept(self) -> list[int]:
        """Only a tensor can become an input, so an op with several results stays with its users."""
        nodes, found, waiting = self.listing.nodes, set[int](), [*self.ends]
        while waiting:
            position = self.resolved(waiting.pop())
            if position not in found and (position in self.allowed or not nodes[position].tensor):
                found.add(position)
                waiting += nodes[position].operands
        return sorted(found)

    @cached_property
    def inputs(self) -> list[int]:
        used = (self.resolved(x) for at in self.kept for x in self.listing.nodes[at].operands)
        kept = set(self.kept)
        return [x for x in dict.fromkeys(used) if x not in kept]

    def without(self, nodes: Collection[int]) -> "Cut":
        """What an end among `nodes` has used is returned in its place."""
        left = frozenset(self.kept).difference(nodes)
        ends, waiting, seen = set[int](), [*self.ends], set[int]()
        while waiting:
            position = self.resolved(waiting.pop())
            if position in left:
                ends.add(position)
            elif position in nodes and position not in seen:
                seen.add(position)
                waiting += self.listing.nodes[position].operands
        return replace(self, allowed=left, ends=frozenset(ends))

    def single_steps(self) -> Iterator[tuple[tuple[str, int], "Cut"]]:
        """Each cut that one change makes, under a name that the change keeps in later cuts."""
        for position in self.kept:
            node = self.listing.nodes[position]
            if position in self.ends:
                yield ("drop", position), replace(self, ends=self.ends - {position})
            if node.tensor or position in self.ends:
                yield ("cut", position), self.without({position})
            if position not in self.ends and self._alike_operands(position):
                yield ("skip", position), replace(self, skipped=self.skipped | {position})

    def _alike_operands(self, position: int) -> list[int]:
        nodes = self.listing.nodes
        if not (result := nodes[position].tensor):
            return []
        operands = ((x, nodes[x].tensor) for x in nodes[position].operands)
        return [x for x, t in operands if t and (t.shape, t.dtype) == (result.shape, result.dtype)]
