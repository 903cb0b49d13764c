"""Making a workload or a program run a checkout's code, and checking that it has."""

import filecmp
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from ..common.errors import UsageError
from ..plan import Plan
from .checkout import OF_ONE_REPOSITORY, Checkout, git

_FILE = re.compile(r"(.*?):\d+: ")


@contextmanager
def inside(checkout: Checkout) -> Iterator[None]:
    """The ranks that start now take their folder and their import paths from this process."""
    here = Path.cwd()
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    given = [_import_path(checkout, x) for x in given if x]
    # An editable install puts its folder on the path, or else has a finder that comes after it.
    installed = [x for x in sys.path[1:] if x] + _folders_of_editable_finders()
    installed = [y for x in installed if (y := _import_path(checkout, x)) != os.path.abspath(x)]
    paths = [*dict.fromkeys([*given, *installed])]
    own = [_import_path(checkout, x) if x else x for x in sys.path]
    (folder := Path(moved(checkout, str(here)))).mkdir(parents=True, exist_ok=True)
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PWD": str(folder)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables))
        stack.enter_context(mock.patch.object(sys, "path", [*own[:1], *paths, *own[1:]]))
        for name in OF_ONE_REPOSITORY:
            os.environ.pop(name, None)
        stack.callback(os.chdir, here)
        os.chdir(folder)
        yield


def _import_path(checkout: Checkout, path: str) -> str:
    """An environment that lies within the repository is no part of any revision."""
    is_environment = "site-packages" in path or Path(path).is_relative_to(sys.prefix)
    is_environment &= not checkout.top.is_relative_to(sys.prefix)
    return os.path.abspath(path) if is_environment else moved(checkout, os.path.abspath(path))


def _folders_of_editable_finders() -> list[str]:
    finders = (x for name, x in [*sys.modules.items()] if name.startswith("__editable__"))
    packages = (path for x in finders for path in getattr(x, "MAPPING", {}).values())
    return [os.path.dirname(path) for path in packages]


def moved(checkout: Checkout, value: Any) -> Any:
    """`value` with each absolute path into the working tree redirected into the copy."""
    if isinstance(value, dict):
        return {key: moved(checkout, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(checkout, each) for each in value)
    if not isinstance(value, str) or not (found := re.fullmatch(r"([\w.-]+=)?(/[^\0]*)", value)):
        return value
    paths = Path(os.path.normpath(found[2])), Path(os.path.realpath(found[2]))
    if not (path := next((x for x in paths if x.is_relative_to(checkout.top)), None)):
        return value
    return f"{found[1] or ''}{checkout.root / path.relative_to(checkout.top)}"


def at_home(checkout: Checkout, plan: Plan) -> Plan:
    """`plan` with the checkout's files named as in the user's working tree."""
    root, top = (json.dumps(str(x))[1:-1] for x in (checkout.root, checkout.top))
    return Plan.from_json(json.loads(json.dumps(plan.to_json()).replace(root, top)))


def files_of(plan: Plan) -> set[Path]:
    """The files with a line that has led to a launch."""
    lines = [op.source for rank in plan.ranks for graph in rank.graphs for op in graph.dataflow]
    lines += (line for rank in plan.ranks for graph in rank.graphs for line in graph.callers)
    lines += (
        x.launch.source for rank in plan.ranks if rank.step for x in rank.step.events if x.launch
    )
    return {Path(found[1]) for line in set(lines) if (found := _FILE.match(line or ""))}


def check_that_its_own_code_ran(checkout: Checkout, plan: Plan) -> None:
    """Raise if the revision ran code from outside its checkout, as then any change would pass."""
    tracked = git(checkout.root, "ls-files", "-z", "--", ":(glob)**/*.py").split("\0")
    for file in sorted(x for x in files_of(plan) if x.is_absolute()):
        _, is_installed, tail = str(file).rpartition("site-packages/")
        if is_installed:
            twins = (name for name in tracked if f"/{name}".endswith(f"/{tail}") and "/" in tail)
            if name := next((x for x in twins if _differs(checkout, x)), None):
                raise UsageError(
                    f"it imports {file}, an installed copy of {name}, and not the revision's own: "
                    "install the project with `pip install -e`"
                )
        elif _is_of_working_tree(checkout, file):
            raise UsageError(
                f"it imports {file} from the working tree, and not from the revision: "
                "look for an absolute path in `sys.path` or in a link"
            )


def _is_of_working_tree(checkout: Checkout, file: Path) -> bool:
    """Whether `file` is in the working tree, and differs from the revision's copy."""
    is_there = file.is_relative_to(checkout.top) and not file.is_relative_to(checkout.root)
    return is_there and _differs(checkout, str(file.relative_to(checkout.top)))


def _differs(checkout: Checkout, name: str) -> bool:
    old, new = checkout.root / name, checkout.top / name
    return not (old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False))
