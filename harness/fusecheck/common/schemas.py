"""Reading an ATen op's call by its schema."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def mutated_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The values that the call writes to, with lists flattened."""
    for position, declared in enumerate(getattr(getattr(op, "_schema", None), "arguments", ())):
        if declared.alias_info is not None and declared.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(declared.name)
            yield from value if isinstance(value, list | tuple) else [value]
