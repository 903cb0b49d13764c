"""A workload's parameters on two sides, taken apart into what can be changed on its own."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..common import secrets
from ..plan.settings import PARAMETER, Setting

_ABSENT = object()
Path = tuple[Any, ...]


class Parameters:
    """Each key of a dictionary counts for itself, and so does each name in a list of names."""

    def __init__(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        self._after = dict(after)
        self._places = dict(_differences((), dict(before), self._after))
        self.settings = list(self._places)

    def of(self, chosen: Collection[Setting]) -> dict[str, Any]:
        """The first side's parameters, except that `chosen` have the second side's values."""
        params = copy.deepcopy(self._after)
        for setting, (path, old) in self._places.items():
            if setting not in chosen:
                holder = params
                for key in path[:-1]:
                    holder = holder[key]
                _set_back(holder, path[-1], old)
        return params


def _differences(path: Path, old: Any, new: Any) -> Iterator[tuple[Setting, tuple[Path, Any]]]:
    name = ".".join(map(str, path))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences((*path, key), old.get(key, _ABSENT), new.get(key, _ABSENT))
    elif _are_names(old) and _are_names(new) and set(old) != set(new):
        for each in (x for x in old + new if (x in old) != (x in new)):
            states = ("listed" if each in side else "left out" for side in (old, new))
            place = old.index(each) if each in old else _ABSENT
            yield Setting(PARAMETER, f"{name}: {each}", *states), ((*path, each), place)
    elif old != new:
        values = ("its default" if x is _ABSENT else repr(x) for x in (old, new))
        yield Setting(PARAMETER, name, *(_without_secret(name, x) for x in values)), (path, old)


def _without_secret(name: str, value: str) -> str:
    return secrets.hide(value, secrets.find([f"{name}={value}"]))


def _are_names(value: Any) -> bool:
    is_texts = isinstance(value, list) and all(isinstance(x, str) for x in value)
    return is_texts and len(set(value)) == len(value)


def _set_back(holder: Any, key: Any, old: Any) -> None:
    """For a name in a list, `old` is its position."""
    if isinstance(holder, list):
        holder.remove(key) if old is _ABSENT else holder.insert(old, key)
    elif old is _ABSENT:
        del holder[key]
    else:
        holder[key] = old
