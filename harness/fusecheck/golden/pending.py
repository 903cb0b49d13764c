"""Changes that failed a test, kept beside the project until somebody accepts or rejects them."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ..common.errors import FusecheckError
from ..common.files import locked, write_atomically
from . import inline, store
from .verdict import Proposal, in_order

_FORMAT = 1
_FOLDER = ".fusecheck"


class Pending:
    def __init__(self, root: Path) -> None:
        self.root, self._file = root, root / _FOLDER / "pending.json"

    @classmethod
    def near(cls, start: Path) -> "Pending":
        """Those of the project that `start` is in."""
        for folder in (start, *start.parents):
            if (folder / _FOLDER).is_dir():
                return cls(folder)
            if os.path.lexists(folder / ".git"):
                break
        return cls(start)

    def read(self) -> list[Proposal]:
        """The worst first."""
        try:
            data = json.loads(self._file.read_bytes())
            if data["format"] != _FORMAT:
                raise ValueError(f"it has format {data['format']}")
            return in_order(map(Proposal.from_json, data["changes"]))
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FusecheckError(
                f"cannot read {self._file}: {error}\nRun the tests again, which replaces it."
            ) from None

    def replace(self, outdated: Callable[[Proposal], bool], new: Iterable[Proposal] = ()) -> None:
        latest = {proposal.place: proposal for proposal in new}
        if not latest and not self._file.exists():
            return
        with locked(self._file.parent):  # Runs on other releases share the file.
            try:
                kept = [x for x in self.read() if x.place not in latest and not outdated(x)]
            except FusecheckError:
                kept = []
            if changes := [*map(dataclasses.asdict, (*kept, *latest.values()))]:
                write_atomically(self._file.with_name(".gitignore"), "*\n")
                write_atomically(self._file, json.dumps({"format": _FORMAT, "changes": changes}))
            else:
                self._file.unlink(missing_ok=True)

    def accept(self, proposal: Proposal) -> None:
        path = self.root / proposal.file
        if proposal.literal is None:
            store.accept(path, proposal)
        else:
            inline.accept(path, proposal)
        self.reject(proposal)

    def reject(self, proposal: Proposal) -> None:
        self.replace(lambda other: other == proposal)
