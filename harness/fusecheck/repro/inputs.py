"""A script's inputs: made-up values, with the layouts and dynamic sizes of the real ones."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ..plan.listing import Size, Tensor
from .cut import Cut
from .spelling import Speller, example, formula, identifier, names_in

_INTEGERS = {
    "zeros": "torch.zeros({shape}, {kind})",
    "bits": "torch.randint(2, {shape}, {kind})",
    "distinct": "torch.arange({count}, {kind}).reshape({shape})",
}


class Inputs:
    """`making` are the lines that make them, and `opening` the function's first lines."""

    def __init__(self, cut: Cut, speller: Speller, sizes: Iterable[str]) -> None:
        """`sizes` are the dynamic sizes that the ops need and do not themselves read from data."""
        self._cut, self._speller, self._examples = cut, speller, cut.listing.sizes
        self.names = {position: f"x{number}" for number, position in enumerate(cut.inputs)}
        self.parameters = [*self.names.values()]
        self._makers: dict[str, list[str]] = {}
        self._marks: list[str] = []
        self.bound: dict[str, str] = {}
        self._ties: list[str] = []
        self._views: list[str] = []
        tensors = {self.names[at]: x for at in cut.inputs if (x := cut.listing.nodes[at].tensor)}
        self._storages = self._shared_storages([*tensors.values()])
        self._plain_sizes = {size for tensor in tensors.values() for size in tensor.shape}
        for name, tensor in tensors.items():
            self._add(name, tensor)
        in_views = (x for line in self._views for x in names_in(line) if x in self._examples)
        for size in dict.fromkeys([*sizes, *in_views]):
            if size not in self.bound:
                self.parameters.append(carrier := f"size_{identifier(size)}")
                self._make(carrier, f"torch.empty({self._examples[size]}, device=device)")
                self._mark(carrier, 0, size)

    @property
    def making(self) -> list[str]:
        lines = [
            f"{names[0]} = {maker}"
            if len(names) == 1
            else f"{', '.join(names)} = ({maker} for _ in range({len(names)}))"
            for maker, names in self._makers.items()
        ]
        return [*lines, *self._marks]

    @property
    def opening(self) -> list[str]:
        bindings = [f"{size} = {place}" for size, place in self.bound.items()]
        return [*bindings, *self._ties, *self._views]

    def _add(self, name: str, tensor: Tensor) -> None:
        shape, strides = self._numbers(tensor.shape), self._numbers(tensor.strides)
        computed = [
            at for at, x in enumerate(tensor.shape) if names_in(x) and x not in self._examples
        ]
        marked = {at: x for at, x in enumerate(tensor.shape) if x in self._examples}
        if computed == [0] and self._is_sliced(tensor):
            (whole,) = set(names_in(tensor.shape[0]))
            shape[0] = self._examples[whole]
            if whole not in self.bound and whole not in self._plain_sizes:
                marked[0] = whole
            self._views.append(f"{name} = {name}[: {self._formulas(tensor.shape[:1])}]")
        elif computed:
            layout = f"[{self._formulas(tensor.shape)}], [{self._formulas(tensor.strides)}]"
            self._views.append(f"{name} = {name}.as_strided({layout})")
            shape, strides, marked = [_span(shape, strides)], [1], {}
        made = self._laid_out(tensor, shape, strides)
        has_gradient = tensor.requires_grad and self._cut.has_gradients
        self._make(name, made + ".requires_grad_()" * has_gradient)
        for dimension, size in sorted(marked.items()):
            self._mark(name, dimension, str(size))

    def _make(self, name: str, maker: str) -> None:
        self._makers.setdefault(maker, []).append(name)

    def _is_sliced(self, tensor: Tensor) -> bool:
        """Whether its rows, such as `n // 4`, can be the first of an input with `n` rows."""
        names = set(names_in(tensor.shape[0]))
        shape, strides = self._numbers(tensor.shape), self._numbers(tensor.strides)
        is_outermost = strides[0] >= _span(shape[1:], strides[1:])
        return len(names) == 1 and is_outermost and shape[0] <= self._examples[names.pop()]

    def _mark(self, name: str, dimension: int, size: str) -> None:
        is_unbacked = size in self._cut.listing.unbacked
        mark = "decorators.mark_unbacked" if is_unbacked else "mark_dynamic"
        self._marks.append(f"torch._dynamo.{mark}({name}, {dimension})")
        if size in self.bound:
            self._ties.append(f"torch._check({name}.shape[{dimension}] == {size})")
        else:
            self.bound[identifier(size)] = f"{name}.shape[{dimension}]"

    def _laid_out(self, tensor: Tensor, shape: list[int], strides: list[int]) -> str:
        if tensor.offset or tensor.storage in self._storages:
            length = tensor.offset + _span(shape, strides)
            memory = self._storages.get(tensor.storage) or self._values(tensor, [length])
            return f"{memory}.as_strided({shape}, {strides}, {tensor.offset})"
        if _is_contiguous(shape, strides):
            return self._values(tensor, shape)
        order = sorted(range(len(shape)), key=lambda at: -strides[at])
        if _is_contiguous([shape[at] for at in order], [strides[at] for at in order]):
            back = ", ".join(str(order.index(at)) for at in range(len(order)))
            return f"{self._values(tensor, [shape[at] for at in order])}.permute({back})"
        return f"{self._values(tensor, [_span(shape, strides)])}.as_strided({shape}, {strides})"

    def _shared_storages(self, tensors: Sequence[Tensor]) -> dict[int | None, str]:
        storages: dict[int | None, str] = {}
        for storage in dict.fromkeys(x.storage for x in tensors if x.storage is not None):
            sharers = [x for x in tensors if x.storage == storage]
            if len(sharers) > 1 and len({x.dtype for x in sharers}) == 1:
                spans = [_span(self._numbers(x.shape), self._numbers(x.strides)) for x in sharers]
                # With room to spare, a defect that reads past the last one does not crash.
                length = 2 * max(x.offset for x in sharers) + max(spans)
                storages[storage] = name = f"storage{len(storages) or ''}"
                self._make(name, self._values(sharers[0], [length]))
        return storages

    def _values(self, tensor: Tensor, shape: list[int]) -> str:
        dtype, where = identifier(tensor.dtype), f"device={self._speller.device(tensor.device)}"
        kind = where if dtype == "float32" else f"dtype=torch.{dtype}, {where}"
        if dtype == "bool":
            return f"torch.rand({shape}, {where}).gt(0.5)"
        if dtype.startswith("float8"):
            return f"torch.randn({shape}, {where}).to(torch.{dtype})"
        if "int" in dtype:
            return _INTEGERS[self._cut.integers].format(
                shape=shape, kind=kind, count=math.prod(shape)
            )
        return f"torch.randn({shape}, {kind})"

    def _numbers(self, sizes: Iterable[Size]) -> list[int]:
        return [example(size, self._examples) for size in sizes]

    def _formulas(self, sizes: Iterable[Size]) -> str:
        return ", ".join(formula(size, self._examples) for size in sizes)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected: Iterator[int] = (math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return all(size == 1 or x == y for size, x, y in zip(shape, strides, expected, strict=True))
