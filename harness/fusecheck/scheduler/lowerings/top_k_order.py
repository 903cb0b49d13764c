"""The order in which ATen's GPU kernels leave a small top k. Ties make it visible.

They gather the elements above the k-th value by position, and then those that equal it. A sorted
top k then goes through a bitonic network of 32 places, which is not stable.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
PLACES = 32


def sorted_as_by_aten(
    items: Sequence[Item], in_order: Callable[[Item, Item], tuple[Item, Item]]
) -> list[Item]:
    """Sort as ATen's network does.

    `in_order(a, b)` gives `(a, b)` if `a` is strictly better, and else `(b, a)`.
    """
    places: list[Item | None] = [*items, *[None] * (PLACES - len(items))]
    for left, right, is_reversed in _exchanges():
        a, b = places[left], places[right]
        pair = (b, a) if a is None else (a, b) if b is None else in_order(a, b)
        places[left], places[right] = pair[::-1] if is_reversed else pair
    return [item for item in places if item is not None]


@functools.cache
def _exchanges() -> list[tuple[int, int, bool]]:
    def merge(length: int) -> Iterator[tuple[int, int, bool]]:
        for distance in (length >> shift for shift in range(1, length.bit_length())):
            lefts = (left for left in range(PLACES) if not left & distance)
            yield from ((left, left + distance, bool(left & length)) for left in lefts)

    return [x for power in range(1, PLACES.bit_length()) for x in merge(1 << power)]
