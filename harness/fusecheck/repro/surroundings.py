"""Ever wider parts of a graph around one miss, from which to start shrinking."""

from collections.abc import Callable, Collection, Iterable, Iterator

from ..plan import Graph, Missed
from ..plan.listing import OPAQUE, Listing, Node
from .cut import Cut
from .spelling import is_view

_MOST_OPS = 400


def anchors(listing: Listing, miss: Missed) -> set[int]:
    """The ops whose loops make the miss's accesses."""
    return {listing.dataflow[access.op] for access in miss.accesses if access.op is not None}


def surroundings(listing: Listing, graph: Graph, miss: Missed) -> Iterator[Cut]:
    launches = [{listing.dataflow[op] for op in launch.computes} for launch in graph.launches]
    ours = anchors(listing, miss)
    pair = set[int]().union(*(launches[access.launch] for access in miss.accesses))

    calls = {listing.dataflow[op] for x in graph.launches if not x.is_kernel for op in x.computes}

    def is_free(position: int) -> bool:
        """Whether it has no launch of its own, or makes a tensor out of nothing."""
        node = listing.nodes[position]
        return node.op != OPAQUE and (not node.is_stored or _is_seeds(node)) and bool(node.tensor)

    def completed(nodes: Collection[int]) -> set[int]:
        def is_taken(position: int) -> bool:
            if _is_result(listing, position):
                return listing.nodes[position].operands[0] in nodes
            return is_free(position)

        return _with_ancestors(listing, nodes, is_taken)

    for region in (completed(_with_paths_between(listing, ours or pair, pair)), completed(pair)):
        yield Cut.of(listing, region)
        # A call makes Inductor store its operand, and copy it if the layout does not suit.
        yield Cut.of(listing, region.union(*(_way_to_call(listing, x, calls) for x in ours)))
        # Whether Inductor stores a value hangs on counts that a part of the graph may not reach.
        yield Cut.of(listing, region, [x for x in region if listing.nodes[x].is_stored])
    region = completed(_with_paths_between(listing, pair, range(len(listing.nodes))))
    for _ in range(3):
        if len(region) > _MOST_OPS:
            return
        yield Cut.of(listing, region)
        edge = region.union(*(listing.nodes[x].operands for x in region))
        edge |= {x for at in edge if _is_result(listing, at) for x in listing.nodes[at].operands}
        touching = (
            ops
            for ops in launches
            if any(
                x in edge or not edge.isdisjoint(listing.nodes[x].operands) for x in completed(ops)
            )
        )
        region = completed(region.union(*touching))
    if len(listing.nodes) <= _MOST_OPS:
        yield Cut.of(listing, range(len(listing.nodes)))


def _way_to_call(listing: Listing, start: int, calls: Collection[int]) -> set[int]:
    """The first call that takes a view of `start`, with those views."""
    ways = {start: set[int]()}
    for position in range(start + 1, len(listing.nodes)):
        node = listing.nodes[position]
        if way := next((ways[x] | {position} for x in node.operands if x in ways), None):
            if position in calls:
                return way
            if is_view(node):
                ways[position] = way
    return set()


def _is_seeds(node: Node) -> bool:
    return node.op.startswith("prims.inductor_seeds.")


def _is_result(listing: Listing, position: int) -> bool:
    """Whether it is one of a call's results, or a collective's after its wait."""
    node = listing.nodes[position]
    if node.op == "operator.getitem":
        source = listing.nodes[node.operands[0]]
        return source.op == OPAQUE or source.is_stored
    return ".wait_tensor." in node.op


def _with_ancestors(
    listing: Listing, nodes: Iterable[int], is_taken: Callable[[int], bool]
) -> set[int]:
    found = set(nodes)
    waiting = [*found]
    while waiting:
        for operand in listing.nodes[waiting.pop()].operands:
            if operand not in found and (is_taken(operand) or not listing.nodes[operand].tensor):
                found.add(operand)
                waiting.append(operand)
    return found


def _with_paths_between(listing: Listing, ends: set[int], within: Collection[int]) -> set[int]:
    """A path may pass through the ops `within`, and through those that have no buffer."""
    below = set(ends)
    for position in range(min(ends, default=0), max(ends, default=0)):
        node = listing.nodes[position]
        if (position in within or not node.is_stored) and not below.isdisjoint(node.operands):
            below.add(position)
    return _with_ancestors(listing, ends, below.__contains__)
