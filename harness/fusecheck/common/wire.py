"""Values for a store that others can write to. Unlike a pickle, reading one runs no code."""

import dataclasses
import json
import sys
from typing import Any

from .errors import FusecheckError

_PACKAGE = __name__.partition(".")[0]
_PLAN_MODULES = "plan.launch", "plan.step", "plan.model", "plan.plan"
_DATA_MODULES = [f"{_PACKAGE}.{x}" for x in (*_PLAN_MODULES, "ranks.status", "targets.outcome")]


def encode(value: Any) -> bytes:
    """Plain values, our own errors and the dataclasses of plans. All else becomes its `repr`."""
    return json.dumps(_tagged(value)).encode()


def decode(message: bytes) -> Any:
    try:
        return json.loads(message, object_hook=_untagged)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FusecheckError("the ranks' store holds a message that no rank wrote") from None


def _tagged(value: Any) -> Any:
    name = type(value).__module__, type(value).__name__
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [*map(_tagged, value)]
    if isinstance(value, tuple):
        return {"tuple": [*map(_tagged, value)]}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, FusecheckError):
        return {"error": [*name, _tagged(value.args), _tagged(vars(value))]}
    if dataclasses.is_dataclass(value) and name[0] in _DATA_MODULES:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"data": [*name, _tagged(fields)]}
    return repr(value)


def _untagged(tagged: dict[str, Any]) -> Any:
    match tagged:
        case {"tuple": list(items)}:
            return tuple(items)
        case {"dict": list(items)}:
            return dict(items)
        case {"error": [module, name, arguments, attributes]}:
            kind = vars(sys.modules[module])[name]
            if isinstance(kind, type) and issubclass(kind, FusecheckError):
                error = kind.__new__(kind, *arguments)
                vars(error).update(attributes)
                return error
        case {"data": [module, name, fields]} if module in _DATA_MODULES:
            kind = vars(sys.modules[module])[name]
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                return kind(**fields)
    raise ValueError("not a value of ours")
