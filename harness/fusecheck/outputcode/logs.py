"""Cutting modules of output code out of logs, traces and pasted text."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import FusecheckError, UsageError
from ..common.files import open_text

SIZE_LIMIT = 4 << 30
_LONGEST_LINE = 1 << 22
_MARKER = "[__output_code]"
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK = re.compile(r"\[rank ?(\d+)\]|\brank[=_](\d+)|_TP(\d+)|\[default(\d+)\]")
_PROCESS = re.compile(r"[VIWEC]\d{4} [\d:.]+ +(\d+) |pid[=_](\d+)")
# What launchers, containers and CI put in front of every line.
_PREFIX = re.compile(
    r"(?:\[(?:rank|default) ?\d+\]: ?|\[rank \d+\] |\([\w:=\- ]+ pid=\d+[^)]*\) "
    r"|\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]? |\[?\d\d:\d\d:\d\d(?:[.,]\d+)?\]? |\d+: |> )+"
)
_CODE = re.compile(r"= async_compile\.|def triton_|triton_\w+\.run\(|extern_kernels\.|# AOT ID")

Stream = tuple[str, int]
"""`("rank", 3)`, or `("process", 1234)` where the text names no rank."""


@dataclass(frozen=True)
class Module:
    stream: Stream
    code: str


def modules_in(path: Path) -> list[Module]:
    files = _files(path)
    if (size := sum(file.stat().st_size for file in files)) > SIZE_LIMIT:
        raise UsageError(_too_large(path, f"{size / 2**30:.1f} GiB"))
    modules = []
    for file in files:
        fallback = _stream(str(file.relative_to(path))) if path.is_dir() else None
        splitter = _Splitter(fallback or ("rank", 0))
        for line in _lines(file):
            splitter.feed(line)
        modules += splitter.finish()
    if not modules:
        raise FusecheckError(
            f"{path} holds no output code of Inductor. Expected a TORCH_LOGS=output_code log, "
            "an output_code.py, a torch_compile_debug folder, a TORCH_TRACE file or a saved plan"
        )
    return modules


def _too_large(path: Path, size: str) -> str:
    return f"{path} is {size}, over the limit of {SIZE_LIMIT >> 30} GiB: keep one rank's lines"


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = list(path.rglob("output_code.py")) or [*path.rglob("*.log"), *path.rglob("*.txt")]

    def numbers_in_order(file: Path) -> list[str]:
        # torch ends a graph's folder name with a counter of compilations.
        counter = file.parent.name.rpartition(".")[2] if file.name == "output_code.py" else ""
        texts = str(file.parent.parent), counter, str(file)
        return [re.sub(r"\d+", lambda number: number[0].zfill(12), text) for text in texts]

    return sorted(found, key=numbers_in_order)


def _lines(file: Path) -> Iterator[str]:
    with open_text(file) as text:
        read = 0
        while line := text.readline(_LONGEST_LINE):
            if (read := read + len(line)) > SIZE_LIMIT:  # A pipe has no size to check first.
                raise UsageError(_too_large(file, "larger"))
            yield (_COLOUR.sub("", line) if "\x1b" in line else line).rstrip("\n")


def _stream(prefix: str) -> Stream | None:
    for kind, pattern in (("rank", _RANK), ("process", _PROCESS)):
        if found := pattern.search(prefix):
            return kind, int(found[found.lastindex or 0][:12])
    return None


class _Splitter:
    """Sorts lines by rank, since ranks that share a terminal interleave theirs."""

    def __init__(self, default: Stream) -> None:
        self._default = default
        self._open: dict[Stream, list[str]] = {}
        self._done: list[Module] = []
        self._structured = False
        self._payload: list[str] | None = None
        self._streams: dict[str, Stream] = {}

    def feed(self, line: str) -> None:
        if line[:1] == "\t" and self._structured:
            if self._payload is not None:
                self._payload.append(line[1:])
        elif (at := line.find(_MARKER, 0, 600)) >= 0:
            self._become_structured()
            self._add(self._stream_of(line[:at]), line[at + len(_MARKER) + 1 :])
        elif '"has_payload"' in line and (at := line.find('] {"')) >= 0:
            self._become_structured()
            self._begin_payload(line, at + 2)
        elif not self._structured:
            prefix = _PREFIX.match(line)
            head = prefix[0] if prefix else ""
            self._add(self._stream_of(head), line[len(head) :])

    def finish(self) -> list[Module]:
        for stream in list(self._open):
            self._close(stream)
        return self._done

    def _stream_of(self, prefix: str) -> Stream:
        if prefix not in self._streams:
            if len(self._streams) > 4096:
                self._streams.clear()
            self._streams[prefix] = _stream(prefix) or self._default
        return self._streams[prefix]

    def _become_structured(self) -> None:
        """Once a line is marked as output code, unmarked lines are the program's own output."""
        if not self._structured:
            self._structured, self._open, self._done = True, {}, []

    def _begin_payload(self, line: str, at: int) -> None:
        self._payload = None
        if not line.startswith('{"inductor_output_code"', at):
            return
        try:
            rank = json.loads(line[at:]).get("rank")
        except (ValueError, RecursionError):
            rank = None
        stream = ("rank", rank) if isinstance(rank, int) else self._default
        self._close(stream)
        self._payload = self._open[stream] = []

    def _add(self, stream: Stream, text: str) -> None:
        if text.startswith(("Output code", "# AOT ID", "```")):
            self._close(stream)
            if not text.startswith("#"):
                return
        self._open.setdefault(stream, []).append(text)

    def _close(self, stream: Stream) -> None:
        code = "\n".join(self._open.pop(stream, ()))
        # Autotuning at compile time puts a quoted copy of the kernels in front.
        if "Compile-time auto-tuning block" not in code[:200] and _CODE.search(code):
            self._done.append(Module(stream, code))
