"""The dtypes that a launch works in, under short names."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

_SHORT = {"bfloat": "bf", "float": "fp", "int": "i", "uint": "u", "complex": "c"}


def dtype_names(dtypes: Iterable[torch.dtype], is_gpu_matmul: bool = False) -> list[str]:
    names = {re.sub(r"^[a-z]+(?=\d)", _shortened, str(x).removeprefix("torch.")) for x in dtypes}
    if is_gpu_matmul and "fp32" in names and _allows_tf32():
        names = names - {"fp32"} | {"tf32"}
    return sorted(names)


def dtypes_of(nodes: Iterable[Node]) -> set[torch.dtype]:
    """The dtypes of the ops' arguments and results."""
    values = (x.meta.get("val") for node in nodes for x in (node, *node.all_input_nodes))
    return {x.dtype for value in values for x in tree_leaves(value) if _counts(x)}


def _counts(value: Any) -> bool:
    """Whether a value's dtype counts. A float64 scalar is only a Python float, so it does not."""
    return isinstance(value, torch.Tensor) and (value.dim() > 0 or value.dtype != torch.float64)


def _shortened(kind: re.Match[str]) -> str:
    return _SHORT.get(kind[0], kind[0])


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # This setting exists from 2.9, where reading `allow_tf32` may raise.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"
