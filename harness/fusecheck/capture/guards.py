"""The guards whose failure has made Dynamo compile a frame again."""

import re

from torch._dynamo import utils as dynamo_utils

from ..plan.model import Incident
from .breaks import first_line
from .frames import line_at
from .provenance import users_lines

# After its condition, a guard may quote the line that made it: "# x = y  # file.py:12 in f".
_AROUND_THE_CONDITION = re.compile(r"^\S+/\S+: |\s+# .*")
_TYPE = re.compile(r"___check_type_id\((.*?), \d+\)(?:, type=<class '(.*?)'>)?")
_IDENTITY = re.compile(r"___check_obj_id\((.*?), \d+\)(?:, type=.*)?")
_QUOTED_LINE = re.compile(r"# ([^#]*?)\s+# (\S+:\d+) in ")


def failed_guards() -> list[Incident]:
    """The failed guards, each at the line that it guards or else at its function's start."""
    found: dict[tuple[str, str], None] = {}
    for code, failures in dynamo_utils.guard_failures.items():
        for text in (str(getattr(x, "reason", x)) for x in failures):
            quoted = [f"{x[2]}: {x[1]}" for x in _QUOTED_LINE.finditer(first_line(text))]
            start = line_at(code.co_filename, code.co_firstlineno)
            source = [*users_lines(text), *quoted, start][0]
            found[_condition(text), source] = None
    return [Incident(*each) for each in found]


def _condition(failure: str) -> str:
    """A failed guard's condition without addresses, which differ in every run."""
    text = _AROUND_THE_CONDITION.sub("", first_line(failure))
    text = _TYPE.sub(lambda x: f"type({x[1]}) is {x[2] or 'the same as before'}", text)
    return _IDENTITY.sub(r"\1 is the same object as before", text)
