"""The parts of Inductor's private classes that the fixes rely on, in every supported release.

The classes themselves differ from one release to the next, so the type checker is not shown them.
"""

from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, Protocol

import sympy
import torch
from torch.fx import Node


class Element(Protocol):
    """One element of a tensor within a kernel, as Inductor's `ops` pass it around."""


Loader = Callable[[list[sympy.Expr]], Element]


class Box(Protocol):
    """A lowered tensor: `TensorBox`."""

    data: Any

    def get_size(self) -> Sequence[sympy.Expr]: ...
    def get_numel(self) -> sympy.Expr: ...
    def get_dtype(self) -> torch.dtype: ...
    def get_device(self) -> torch.device: ...
    def get_name(self) -> str: ...
    def get_read_names(self) -> AbstractSet[str]: ...
    def maybe_get_stride(self) -> Sequence[sympy.Expr] | None: ...
    def make_loader(self) -> Loader: ...
    def realize(self) -> object: ...
    def realize_hint(self) -> None: ...


class Lowering(Protocol):
    """A graph that is being lowered: `GraphLowering`."""

    current_node: Node
    env: Mapping[Node, Any]
    no_fuse_buffer_names: set[str]


class Dep(Protocol):
    """A node's read or write of a buffer. Only a `MemoryDep` has more than its name."""

    name: str
    index: sympy.Expr
    size: Sequence[sympy.Expr]
    var_names: Sequence[sympy.Symbol]

    def normalize(self) -> "Dep": ...
    def rename(self, names: Mapping[str, str]) -> "Dep": ...
    def is_indirect(self) -> bool: ...
    def has_unbacked_symbols(self) -> bool: ...
    def get_numel(self) -> sympy.Expr: ...


class ReadWrites(Protocol):
    reads: AbstractSet[Dep]
    writes: AbstractSet[Dep]


class User(Protocol):
    node: "Snode"
    is_weak: bool


class Buffer(Protocol):
    """A node's result: `SchedulerBuffer`."""

    node: Any
    scheduler: "Schedule"
    defining_op: "Snode"
    users: Sequence[User]
    mpi_buffer: Any

    def get_name(self) -> str: ...
    def get_aliases(self) -> Sequence[str]: ...
    def get_mutations(self) -> Sequence[str]: ...


class Snode(Protocol):
    """One of the scheduler's nodes, fused or not: `BaseSchedulerNode`."""

    node: Any
    """Its operation in Inductor's IR."""
    scheduler: "Schedule"
    group: tuple[torch.device, Sequence[sympy.Expr]]
    """Its device, and the sizes of its parallel and its reducing loop."""
    ancestors: AbstractSet[str]
    read_writes: ReadWrites
    min_order: int
    mpi_node: Any
    """What Inductor's planning of the peak knows of it."""
    _body: Any
    snodes: Sequence["Snode"]
    """The parts of a fused node. Other nodes lack this field."""
    node1: "Snode"
    """The row reduction of a mix-order node. Other nodes lack this field."""

    def get_name(self) -> str: ...
    def get_nodes(self) -> Sequence["Snode"]: ...
    def get_device(self) -> torch.device: ...
    def get_outputs(self) -> Sequence[Buffer]: ...
    def get_buffer_names(self) -> AbstractSet[str]: ...
    def get_operation_names(self) -> AbstractSet[str]: ...
    def used_buffer_names(self) -> AbstractSet[str]: ...
    def used_or_aliased_buffer_names(self) -> AbstractSet[str]: ...
    def is_reduction(self) -> bool: ...
    def is_extern(self) -> bool: ...
    def is_template(self) -> bool: ...
    def add_fake_dep(self, dep: Dep) -> None: ...
    def mark_run(self) -> None: ...
    def decide_inplace_update(self) -> None: ...


class Schedule(Protocol):
    """Inductor's `Scheduler`."""

    nodes: list[Snode]
    name_to_buf: Mapping[str, Buffer]
    name_to_donated_buffer: Mapping[str, Buffer]
    name_to_node: Mapping[str, Snode]
    name_to_fused_node: dict[str, Snode]
    mutation_real_name: Mapping[str, str]

    def get_backend(self, device: torch.device) -> Any: ...
