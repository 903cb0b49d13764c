"""Cutting modules of output code out of logs, traces and pasted text."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..common.errors import FusecheckError, UsageError
from ..common.files import open_text
from . import aoti, caches
from .lines import read_lines, too_large, unwrapped
from .writers import LAUNCHERS_PREFIX, Writer, natural, writer_of

SIZE_LIMIT = 4 << 30
_MARKER = re.compile(r"\[__output_code\] ?|\S*__output_code: \[\w+\] ?")
_CODE = re.compile(
    r"= async_compile\.|def triton_|triton_\w+\.run\(|extern_kernels\.|# AOT ID|^\s*cpp_fused\w*\("
)
_START_OF_AN_EXCERPT = re.compile(
    rf"{_CODE.pattern}|Original ATen: \["
    r"|^\s*(def (call|partition_\d+)\(|@triton|\w+ = empty_strided)"
    r"|torch\.ops\.\w+\.\w+\.\w+\((buf|arg)|^from ctypes import c_void_p"
)
_LAST_LINE = "compiled_module_main("
_TUNING = "Compile-time auto-tuning block"
_OUTPUT_CODE, _RECOMPILE = '{"inductor_output_code"', '{"artifact": {"name": "recompile_reasons"'
_AOTI_WRAPPER = '{"graph_dump": {"name": "inductor_aot_wrapper_code"'
_VERSION = re.compile(r'"pytorch_version": "(\d+\.\d+[\w.+]{0,60})"')
_PROSE_LINES = 2000
"""After so many lines that are not indented, an excerpt has ended."""
_WRITER_IN_A_PATH = re.compile(r"rank[=_]\d+|pid[=_]\d+|_TP\d+")
_RAY_DROPPED_LINES = re.compile(r"\[repeated \d+x across cluster\]")


@dataclass
class Module:
    writer: Writer
    has_start: bool
    """Whether the log has its first line."""
    is_open: bool = False
    """Whether the log stops within it, though torch would have told its end."""
    code: str = ""


@dataclass
class Log:
    modules: list[Module] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    torch: str = ""
    """The version, if a trace tells it."""
    recompiles: dict[Writer, list[str]] = field(default_factory=dict)
    """The guard that failed, for each recompile that a trace tells."""


def read_log(path: Path, lines: Iterable[str] | None = None) -> Log:
    """`lines` are those of `path`, if the caller has opened it."""
    if path.is_dir() and (ranks := caches.rank_folders(path)):
        return _read_cache(path, ranks)
    files, log = _files(path), Log()
    if (size := sum(file.stat().st_size for file in files)) > SIZE_LIMIT:
        raise UsageError(too_large(path, f"{size / 2**30:.1f} GiB", SIZE_LIMIT))
    empty = []
    for file in files:
        splitter = _Splitter(file, log)
        if lines is None:
            with open_text(file) as text:
                found = splitter.split(read_lines(text, file, SIZE_LIMIT))
        else:
            found = splitter.split(lines)
        for module in found if path.is_dir() else ():
            module.writer = _in_file(module.writer, str(file.relative_to(path)))
        log.modules += found
        empty += [file.name] * (not found)
    if not log.modules:
        raise FusecheckError(
            f"{path} holds no output code of Inductor. Expected a TORCH_LOGS=output_code log, "
            "an output_code.py, a torch_compile_debug folder, a TORCH_TRACE file, vLLM's compile "
            "cache or a saved plan"
        )
    if empty:
        more = f" and {len(empty) - 5} more" * (len(empty) > 5)
        log.skipped.append(f"files with no output code: {', '.join(empty[:5])}{more}")
    return log


def _read_cache(path: Path, ranks: list[Path]) -> Log:
    log, artifacts = Log(), [*map(caches.artifacts_in, ranks)]
    if (size := sum(x.stat().st_size for own in artifacts for x in own)) > SIZE_LIMIT:
        raise UsageError(too_large(path, f"{size / 2**30:.1f} GiB", SIZE_LIMIT))
    for rank, own in enumerate(artifacts):
        for artifact in own:
            if not (found := caches.code_in(artifact)):
                raise FusecheckError(f"{artifact} holds no output code of Inductor")
            writer = writer_of("")._replace(rank=rank)
            log.modules += (Module(writer, True, code=_without_tuning(x)) for x in found)
    return log


def _without_tuning(code: str) -> str:
    """A module that tunes its kernels as it compiles begins with a quoted copy of them."""
    return "".join(code.partition("# AOT ID")[1:]) if _TUNING in code[:200] else code


def _in_file(writer: Writer, name: str) -> Writer:
    """Containers repeat each other's process ids, so a process has one file."""
    label = name if writer.pid else " ".join(_WRITER_IN_A_PATH.findall(name))
    return writer._replace(label=f"{label} {writer.label}".strip())


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    patterns = "*.log", "*.txt", "*.out", "*.err", "*.jsonl", "*.gz"
    found = list(path.rglob("output_code.py")) or [x for p in patterns for x in path.rglob(p)]

    def numbers_in_order(file: Path) -> list[str]:
        # torch ends a graph's folder name with a counter of compilations.
        counter = file.parent.name.rpartition(".")[2] if file.name == "output_code.py" else ""
        return [natural(text) for text in (str(file.parent.parent), counter, str(file))]

    return sorted(filter(Path.is_file, found), key=numbers_in_order)


@dataclass
class _Draft:
    module: Module
    lines: list[str] = field(default_factory=list)
    prose: int = 0
    is_aoti: bool = False


class _Splitter:
    """Sorts lines by their writers, since ranks that share a terminal interleave theirs."""

    def __init__(self, file: Path, log: Log) -> None:
        self._file, self._log, self._skipped = file, log, log.skipped
        self._is_in_tuning = False
        self._reasons: list[str] | None = None
        self._open: dict[Writer, _Draft] = {}
        self._done: list[Module] = []
        self._codes: dict[str, str] = {}
        self._marked = False
        self._traced: Writer | None = None

    def split(self, lines: Iterable[str]) -> list[Module]:
        for line in unwrapped(lines):
            self._feed(line)
        for writer, draft in list(self._open.items()):
            ended = any(_LAST_LINE in line for line in draft.lines[-5:])
            draft.module.is_open = self._marked and not (ended or draft.is_aoti)
            self._close(writer)
        return self._done

    def _feed(self, line: str) -> None:
        if line[:1] == "\t" and self._marked:
            if self._traced:
                self._open[self._traced].lines.append(line[1:])
            elif self._reasons is not None and (reason := line.strip().strip('[]",')):
                self._reasons.append(reason)
            return
        self._reasons = None
        if '"pytorch_version"' in line and (version := _VERSION.search(line)):
            self._log.torch = version[1]
        if self._traced and line:
            self._close(self._traced)
            self._traced = None
        if "__output_code" in line[:1000] and (marker := _MARKER.search(line[:1020])):
            self._expect_marks()
            self._marked_line(writer_of(line[: marker.start()]), line[marker.end() :])
        elif '"has_payload"' in line and (at := line.find('] {"')) >= 0:
            self._expect_marks()
            self._trace_entry(line[: at + 1], line[at + 2 :])
        elif not self._marked:
            prefix = found[0] if (found := LAUNCHERS_PREFIX.match(line)) else ""
            self._bare_line(prefix, line[len(prefix) :])

    def _expect_marks(self) -> None:
        """Once a line is marked as output code, unmarked lines are the program's own output."""
        if not self._marked:
            modules = [*self._done, *(draft.module for draft in self._open.values())]
            if any(module.has_start for module in modules):
                self._skipped.append("code before the first line that torch has marked")
            self._marked, self._open, self._done = True, {}, []

    def _marked_line(self, writer: Writer, text: str) -> None:
        if "x across cluster]" in text and _RAY_DROPPED_LINES.search(text):
            raise FusecheckError(
                f"{self._file} lacks lines that Ray took for repeats: set RAY_DEDUP_LOGS=0"
            )
        if text.startswith("Output code:"):
            self._begin(writer, has_start=True)
        elif text.startswith("Output code written"):
            self._close(self._continued(writer))
        else:
            draft = self._open.get(writer := self._continued(writer))
            if text.startswith("# AOT ID") and not (draft and _is_preamble(draft.lines)):
                draft = self._begin(writer, has_start=True)
            (draft or self._begin(writer, has_start=False)).lines.append(text)

    def _trace_entry(self, header: str, entry: str) -> None:
        if not entry.startswith((_OUTPUT_CODE, _AOTI_WRAPPER, _RECOMPILE)):
            return
        try:
            rank = json.loads(entry).get("rank")
        except (ValueError, RecursionError):
            rank = None
        writer = writer_of(header)._replace(rank=rank if isinstance(rank, int) else None)
        if entry.startswith(_RECOMPILE):
            self._reasons = self._log.recompiles.setdefault(writer, [])
        else:
            self._traced = writer
            self._begin(writer, has_start=True).is_aoti = entry.startswith(_AOTI_WRAPPER)

    def _bare_line(self, prefix: str, text: str) -> None:
        if text.startswith("# AOT ID"):
            self._is_in_tuning = False
            self._begin(writer_of(prefix), has_start=True).lines.append(text)
            return
        self._is_in_tuning = self._is_in_tuning or text.startswith(_TUNING)
        if self._is_in_tuning:
            return
        if not self._open and not _START_OF_AN_EXCERPT.search(text):
            return
        draft = self._open.get(writer := self._continued(writer_of(prefix)))
        if text.startswith(("```", "Output code")):
            self._close(writer)
        elif draft or _START_OF_AN_EXCERPT.search(text):
            draft = draft or self._begin(writer, has_start=False)
            draft.lines.append(text)
            draft.prose = 0 if text[:1] == " " or _CODE.search(text) else draft.prose + 1
            if _LAST_LINE in text or draft.prose > _PROSE_LINES:
                self._close(writer)

    def _continued(self, writer: Writer) -> Writer:
        """A label that changes from line to line, such as a line number, names no process."""
        alike = [] if writer in self._open else [x for x in self._open if x[1:] == writer[1:]]
        if len(alike) != 1:
            return writer
        self._open[alike[0]].module.writer = writer._replace(label="")
        return alike[0]

    def _begin(self, writer: Writer, has_start: bool) -> _Draft:
        self._close(writer)
        self._open[writer] = _Draft(Module(writer, has_start))
        return self._open[writer]

    def _close(self, writer: Writer) -> None:
        if not (draft := self._open.pop(writer, None)):
            return
        code = "\n".join(draft.lines)
        code = aoti.as_python(code) if draft.is_aoti else _without_tuning(code)
        if (
            draft.is_aoti
            or any(map(_CODE.search, draft.lines if code else ()))
            or (draft.module.has_start and draft.module.is_open)
        ):
            draft.module.code = self._codes.setdefault(code, code)
            self._done.append(draft.module)


def _is_preamble(lines: list[str]) -> bool:
    return "auto-tuning block" in "".join(lines[:3]) or not "".join(lines[:3]).strip()
