"""Why Dynamo left a line or a whole frame uncompiled."""

import re
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from ..common.patches import Patches
from ..plan.model import Incident
from .frames import is_users, line_at

_LIMIT = re.compile(r"recompile.?limit|BackendCompilerFailed|InductorError", re.IGNORECASE)


class BreakLog:
    def __init__(self, patches: Patches) -> None:
        # Dynamo must not be imported before the program has imported it.
        from torch._dynamo import convert_frame, exc

        self.skipped: dict[CodeType, str] = {}
        """The frames that Dynamo gave up, as in a loop or a `try`. It counts no break for them."""
        self._at_line: dict[tuple[str, int], str] = {}
        self._latest: str | None = None
        self._sources: dict[str, dict[str, None]] = {}
        """For each reason, the lines that it was given for."""
        patches.wrap(exc.Unsupported, "__init__", self._note_refusal)
        patches.wrap(convert_frame, "_compile", self._note_outcome)

    def reason_for(self, frame: FrameType) -> str | None:
        place = frame.f_code.co_filename, frame.f_lineno
        return self.skipped.get(frame.f_code) or self._at_line.get(place)

    def incidents(self, reasons: Iterable[str]) -> list[Incident]:
        return [
            Incident(reason, source or None)
            for reason in dict.fromkeys(reasons)
            for source in self._sources.get(reason, [""])
        ]

    def _note_refusal(self, stock: Callable[..., None], error: Any, *args: Any, **kw: Any) -> None:
        stock(error, *args, **kw)
        for place in error.real_stack or ():
            self._at_line[place.filename, place.lineno] = first_line(error.msg)
            self._latest = f"{first_line(error.msg)}, at {place.filename}:{place.lineno}"
        for place in [x for x in error.real_stack or () if is_users(x.filename)][-1:]:
            source = line_at(place.filename, place.lineno)
            self._sources.setdefault(first_line(error.msg), {})[source] = None
            self._sources[self._latest or ""] = {source: None}

    def _note_outcome(
        self, stock: Callable[..., Any], code: CodeType, *args: Any, **kw: Any
    ) -> Any:
        self._latest, outcome = None, None
        try:
            outcome = stock(code, *args, **kw)
        except Exception as error:
            # A refusal that no line of the frame led to is no loss: Dynamo takes no generators.
            if not hasattr(error, "real_stack") or _LIMIT.search(f"{type(error).__name__} {error}"):
                self._latest = first_line(str(error))
            raise
        finally:
            if self._latest and not (outcome and outcome.guarded_code):
                self.skipped[code] = f"Dynamo skipped all of {code.co_name}: {self._latest}"
                start = {line_at(code.co_filename, code.co_firstlineno): None}
                self._sources[self.skipped[code]] = self._sources.get(self._latest, start)
        return outcome


def first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]
