"""A combo kernel with an argument that equals 1 fails in Triton.

Defect: a combo kernel with such an argument, like the seed offset of a second dropout, fails in
Triton's compiler.

Cause: the kernel's signature calls the argument a `constexpr`, but its table of constants is empty.

Fix: declare a combo kernel's arguments that equal 1 as constants, as other kernels do.

Safe because: the value is known to be 1 at compile time, by the same test that ordinary kernels
use. A kernel without such an argument is unchanged.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.triton_utils import equal_1_arg_indices

from ....common.patches import arguments_of
from ...failures import fired

_EMPTY = "'constants': {}"


def with_constants(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    signature = arguments_of(stock, args, kwargs)["signature"]
    ones = {signature[index].name: 1 for index in equal_1_arg_indices(signature)}
    line = stock(*args, **kwargs)
    if ones and _EMPTY not in line:
        raise ValueError("a combo kernel has no empty table of constants")
    if ones:
        fired(__name__)
    return line.replace(_EMPTY, f"'constants': {ones!r}", 1)
