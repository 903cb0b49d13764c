"""Which process wrote a line of a log, and which rank that is."""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

_TORCH_RANK = re.compile(r"\[rank ?(\d{1,9})\]:?")
_TORCH_HEADER = re.compile(r"[VIWEC]\d{4} [\d:.]+ +(\d{1,18}) .*|\[\d+/\d+(?:_\d+)?\].*")
_PID = re.compile(r"pid[=_](\d{1,18})")
_TIME = re.compile(r"\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?")
_LAUNCHERS_RANK = re.compile(
    r"rank[=_](\d{1,9})|_TP(\d{1,9})|^(\d{1,9}):|\[default(\d{1,9})\]|^\[\d+,(\d{1,9})\]<"
)
LAUNCHERS_PREFIX = re.compile(
    r"(?:\[(?:rank|default) ?\d+\]: ?|\[rank \d+\] |\([\w:=\- ]+ pid=\d+[^)]*\) "
    r"|\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]? |\[?\d\d:\d\d:\d\d(?:[.,]\d+)?\]? | {0,3}\d+: |> "
    r"|\[pod/[^\]]+\] |\[from [^\]]+\] |\[\d+,\d+\]<std\w+>: ?)+"
)
"""What can be told from code, in a line that torch has not marked."""


class Writer(NamedTuple):
    label: str = ""
    """What launchers and containers put in front, such as `(Worker_PP1_TP0 pid=7)`."""
    rank: int | None = None
    """The rank that torch reports. Data-parallel engines each have a rank 0."""
    pid: int | None = None


@functools.lru_cache(maxsize=4096)
def writer_of(prefix: str) -> Writer:
    header, rank = _TORCH_HEADER.search(prefix), _TORCH_RANK.search(prefix)
    outer = prefix[: header.start()] if header else prefix
    pid = (header and header[1]) or next(iter(_PID.findall(outer)), None)
    label = " ".join(_TIME.sub("", _TORCH_RANK.sub("", outer)).split()).strip("> ")
    return Writer(label, int(rank[1]) if rank else None, int(pid) if pid else None)


def ranks_of(writers: Collection[Writer]) -> tuple[dict[Writer, int], bool]:
    """A rank for each writer, and whether the log itself gives those numbers."""
    # A process that compiles before it joins its group has lines with and without a rank.
    told: dict[tuple[str, int | None], list[Writer]] = {}
    for writer in writers:
        if writer.rank is not None and writer.pid is not None:
            told.setdefault((writer.label, writer.pid), []).append(writer)
    same = {x: x if x.rank is not None else told.get((x.label, x.pid), [x])[0] for x in writers}
    processes = sorted(set(same.values()), key=_in_order)
    claimed = [rank for rank in map(_claimed_rank, processes) if rank is not None]
    is_told = len(set(claimed)) == len(processes)
    numbers = dict(zip(processes, claimed if is_told else range(len(processes)), strict=True))
    return {writer: numbers[same[writer]] for writer in writers}, is_told or len(processes) == 1


def _claimed_rank(writer: Writer) -> int | None:
    if writer.rank is None and (found := _LAUNCHERS_RANK.search(writer.label)):
        return int(found[found.lastindex or 0])
    return writer.rank


def _in_order(writer: Writer) -> tuple[str, int, int]:
    return natural(writer.label), writer.rank or 0, writer.pid or 0


def natural(text: str) -> str:
    """A key that sorts `rank10` after `rank9`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text)
