"""A reduction and its pointwise consumer stay apart over rows such as `tokens // 4`.

Defect: over `n = tokens // 4` rows, a norm and the quantisation after it become two kernels. If
`tokens` is unbacked they become three, or fail to compile.

Causes: to fuse, Inductor must split the consumer's flat loop of `8192 * n` into `n` rows of 8192.
It asks whether `8192 * n > n`, which is false for `n = 0`, and divides with a floor division that
does not cancel `n // n`. It also scores memory of unbacked size as 0 bytes, so that nodes seem to
share no data. 2.8 demands to know whether an unbacked `n` is 1, and so a broadcast.

Fix: fuse a reduction with its pointwise consumer whatever expression counts the rows.

Safe because: the split is tried only where stock gives up, and only accepted if the sizes multiply
out as an identity of polynomials, which holds for every value, 0 included. The score ranks
candidates and has no part in deciding what is legal. We answer "not 1" only to size-oblivious
questions, whose askers must be right for sizes 0 and 1 under that answer; torch gives it for `u`
and we extend it to `u // 4`.

Limit: on torch 2.8 the unbacked case also needs the fix while Dynamo traces, so use `with
fixed_scheduler()` there, and not the backend.
"""

from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from ...compat.protocols import Dep, Schedule, Snode
from ...compat.releases import size_estimate
from ...failures import fired, times_fired
from ...rounding import note_boundary


def not_known_to_be_one(
    stock: Callable[..., Any], shape_env: ShapeEnv, question: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return stock(shape_env, question, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        oblivious = kwargs.get("size_oblivious", args[2:3] == (True,))
        if oblivious and isinstance(question, sympy.Eq | sympy.Ne) and question.rhs == 1:
            fired(__name__)
            return sympy.true if isinstance(question, sympy.Ne) else sympy.false
        raise


def shared_size(size: int, scheduler: Schedule, dep: Dep, *args: Any, **kwargs: Any) -> int:
    if size or not isinstance(dep, MemoryDep) or not dep.has_unbacked_symbols():
        return size
    fired(__name__)
    in_bytes = args[0] if args else kwargs.get("count_bytes", True)
    width = V.graph.get_dtype(dep.name).itemsize if in_bytes else 1
    return size_estimate(V.graph.sizevars, dep.get_numel()) * width


def keep_roundings(
    stock: Callable[..., bool],
    scheduler: Schedule,
    first: Snode,
    second: Snode,
    *args: Any,
    **kwargs: Any,
) -> bool:
    """Note the fusions that only this fix allows, to keep the roundings that stock has there."""
    before = times_fired(__name__)
    can_fuse = stock(scheduler, first, second, *args, **kwargs)
    if can_fuse and times_fired(__name__) > before:
        note_boundary(first, second)
    return can_fuse
