"""Naming the rank at fault. A rank that times out in a collective is usually waiting for it."""

import os
import signal
from collections import Counter
from collections.abc import Mapping

from ..common.errors import FusecheckError, RankError, UsageError
from ..common.text import name_ranks
from ..targets.outcome import Raised
from .status import Died, Snapshot, Status

_OUTPUT_LINES = 30
_LIMIT_VARIABLE = "FUSECHECK_OUTPUT_LIMIT_MB"
_PEER_IS_GONE = ("Connection closed by peer", "Connection reset by peer", "remote process exit")


def failure(statuses: Mapping[int, Status]) -> FusecheckError | None:
    """The error to report when a rank has died or raised."""
    died = {rank: s.state for rank, s in statuses.items() if isinstance(s.state, Died)}
    raised = {rank: s.state for rank, s in statuses.items() if isinstance(s.state, Raised)}
    if died:
        rank = min(died, key=lambda rank: died[rank].at)
        return RankError(rank, f"rank {rank} {_death(died[rank])}", _output(rank, statuses[rank]))
    if not raised:
        return None
    causes = {r: x for r, x in raised.items() if not any(t in x.summary for t in _PEER_IS_GONE)}
    first = min((causes or raised).values(), key=lambda error: error.at)
    alike = sorted(rank for rank, error in raised.items() if error.summary == first.summary)
    rank, error = alike[0], raised[alike[0]]
    if error.wrong_usage:
        return UsageError(error.summary)
    if error.culprit is not None:
        return RankError(error.culprit, error.summary, error.traceback)
    others = f"the same on {name_ranks(alike[1:])}" if alike[1:] else ""
    return RankError(
        rank, error.summary, _joined(others, error.traceback, _output(rank, statuses[rank]))
    )


def hang(statuses: Mapping[int, Status], seconds: float) -> RankError:
    stuck = {rank: s.state for rank, s in sorted(statuses.items()) if isinstance(s.state, Snapshot)}
    late = _late_ranks(stuck)
    rank, waiting = late[0], [rank for rank in stuck if rank not in late]
    what = f"timed out after {seconds:g} s: {name_ranks(late)} did not "
    what += f"arrive where {name_ranks(waiting)} waited" if waiting else "finish"
    details = [f"stack of rank {rank}:\n{stuck[rank].stack}", _output(rank, statuses[rank])]
    if waiting:
        details.append(f"stack of rank {waiting[0]}, which waited:\n{stuck[waiting[0]].stack}")
    return RankError(rank, what, _joined(*details))


def excess_output(statuses: Mapping[int, Status]) -> RankError | None:
    """Output beyond the limit is a fault: a runaway print, most of which has been dropped."""
    try:
        limit = float(os.environ.get(_LIMIT_VARIABLE) or 64)
    except ValueError:
        raise UsageError(f"{_LIMIT_VARIABLE} must be a number") from None
    rank = max(statuses, key=lambda rank: statuses[rank].printed)
    megabytes = statuses[rank].printed / 1e6
    if megabytes <= limit:
        return None
    what = (
        f"rank {rank} printed {megabytes:.0f} MB, over the limit of {limit:g} ({_LIMIT_VARIABLE})"
    )
    return RankError(rank, what, _output(rank, statuses[rank]))


def _late_ranks(stuck: Mapping[int, Snapshot]) -> list[int]:
    answered = {rank: snapshot for rank, snapshot in stuck.items() if snapshot.responsive}
    silent = [rank for rank in stuck if rank not in answered]
    furthest: Counter[tuple[int, ...]] = Counter()
    for snapshot in answered.values():
        furthest |= Counter(snapshot.issued)
    behind = [
        rank
        for rank, snapshot in answered.items()
        if any(count < furthest[group] for group, count in snapshot.issued.items())
    ]
    busy = [rank for rank, snapshot in answered.items() if not snapshot.waiting]
    last_barrier = max((snapshot.barriers for snapshot in answered.values()), default=0)
    # With several groups, a rank can be behind in one because it is held up in another.
    suspects = (
        [rank for rank in behind if rank in busy],
        silent if len(silent) <= len(answered) else [],
        behind,
        [rank for rank, snapshot in answered.items() if snapshot.barriers < last_barrier],
        busy,
    )
    return next(filter(None, suspects), list(stuck))


def _death(died: Died) -> str:
    if died.status is None:
        return "was killed"
    if died.status >= 0:
        return f"exited with status {died.status}"
    number = -died.status
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    hint = (
        "as when the machine runs out of memory" if name == "SIGKILL" else signal.strsignal(number)
    )
    return f"was killed by {name} ({hint})"


def _output(rank: int, status: Status) -> str:
    lines = [line[:300] for line in status.output.splitlines() if line.strip()]
    # After a crash, faulthandler's stack starts with the innermost frame and can be long.
    crash = next((i for i, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
    if crash is not None:
        lines = lines[max(0, crash - _OUTPUT_LINES // 2) : crash + _OUTPUT_LINES // 2]
    elif len(lines) > _OUTPUT_LINES:
        lines[5 : 5 - _OUTPUT_LINES] = ["..."]
    return "\n  ".join([f"output of rank {rank}:", *lines]) if lines else ""


def _joined(*parts: str) -> str:
    return "\n".join(filter(None, parts))
