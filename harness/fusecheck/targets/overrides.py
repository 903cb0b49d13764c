"""Replacing the dispatcher's kernels for a while."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def overridden(key: str, kernels: Mapping[str, Any]) -> Iterator[None]:
    """`kernels` are for the dispatch key `key`, under names such as `aten::empty_strided`."""
    with ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden.
            for name, kernel in kernels.items():
                namespace, _, op = name.partition("::")
                library = torch.library.Library(namespace, "IMPL")
                stack.callback(library._destroy)
                # Overrides nest: vLLM's worker overrides the allocators that its target already
                # has.
                library.impl(op, kernel, key, allow_override=True)
        yield
