"""A norm over `batch * (length + 1)` rows fails to compile.

Defect: a norm after a token is put in front, with batch and length dynamic, fails to compile with
an assertion or CantSplit.

Cause: the scheduler multiplies sizes out before it compares them, and fuses. The analysis of
coalescing and the code generator then compare them as they are written.

Fix: take `batch * (length + 1)` and `batch * length + batch` rows for the same.

Safe because: two sizes are taken as equal only if they are the same polynomial.

Upstream: pytorch#186426.
"""

from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor.virtualized import V

from ...compat.protocols import Snode
from ...failures import fired


def in_own_spelling(
    stock: Callable[..., Any], node: Snode, rows: Any, *args: Any, **kwargs: Any
) -> Any:
    own = sympy.prod(node._body.sizes[0], sympy.S.One)
    is_same = V.graph.sizevars.simplify(own - rows) == 0
    if is_same and own != rows:
        fired(__name__)
    return stock(node, own if is_same else rows, *args, **kwargs)
