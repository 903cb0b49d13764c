"""A kernel whose index has a division within a division fails to compile.

Defect: padding a regrouped tensor after a group quantiser can fail to compile with a bare
AssertionError.

Cause: the search for a good tiling removes one level of divisions, and asserts that none is left.

Fix: compile a kernel whose index has a division within a division.

Safe because: the search is only advice, and we give the answer that it gives for any index that it
cannot solve.
"""

from collections.abc import Callable
from typing import Any

import sympy

from ...failures import fired


def or_no_advice(stock: Callable[[Any], Any], index: sympy.Expr) -> Any:
    try:
        return stock(index)
    except AssertionError:
        fired(__name__)
        return None
