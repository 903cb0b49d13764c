"""Inside the program: one process becomes each of the ranks to trace, once it asks for its rank.

They share the imports up to there, which are most of the cost of a rank that compiles nothing.
"""

import importlib
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.patches import Patches
from .request import FOLDER_VARIABLE, FORKS_VARIABLE

FORKED = "forked"
"""The file in the journals' folder that shows that the process has forked into ranks."""
_RANK_VARIABLES = "RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK"


def fork_at_first_question() -> None:
    patches = Patches()

    def read(stock: Callable[..., Any], variables: Any, name: Any) -> Any:
        # torch reads these for its logs while it is imported, and libraries go through all items.
        is_routine = _is_importing("torch") or sys._getframe(2).f_code.co_name == "__iter__"
        if name in _RANK_VARIABLES and not is_routine:
            patches.close()
            if request := os.environ.get(FORKS_VARIABLE):
                os.environ[FORKS_VARIABLE] = ""
                _become_each(**json.loads(request))
        return stock(variables, name)

    patches.wrap(type(os.environ), "__getitem__", read)


def _is_importing(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _become_each(places: list[dict[str, str]], seconds: int) -> None:
    """Returns only in the children."""
    if not any(map(_is_importing, [x for x in sys.modules if x.startswith("torch.")])):
        importlib.import_module("torch._inductor.compile_fx")
    Path(os.environ[FOLDER_VARIABLE], FORKED).touch()
    running: set[int] = set()
    for place in places:
        while len(running) >= len(os.sched_getaffinity(0)):
            running.discard(os.wait()[0])
        if not (child := os.fork()):
            signal.alarm(seconds)  # A thread that held a lock did not come along.
            os.environ.update(place)
            return
        running.add(child)
    while running:
        running.discard(os.wait()[0])
    os._exit(0)
