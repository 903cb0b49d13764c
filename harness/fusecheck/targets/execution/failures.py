"""An exception in a rank, cut down to its cause and the user's own frames."""

import traceback
from collections.abc import Iterator

from ...capture.frames import is_users
from ...common.errors import FusecheckError, RankError, UsageError
from ..outcome import Raised

_ADVICE = ("Set TORCHDYNAMO_VERBOSE", "Set TORCH_LOGS", "For more information", "For extended logs")
_MESSAGE_LINES, _FRAMES = 25, 8


def describe_failure(error: BaseException, at: float) -> Raised:
    for cause in causes(error):
        if isinstance(cause, RankError):
            return Raised(cause.what, cause.details, culprit=cause.rank, at=at)
        if isinstance(cause, FusecheckError):
            return Raised(str(cause), wrong_usage=isinstance(cause, UsageError), at=at)
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    lines = [_cut(line, 600) for line in lines if line.strip() and not line.startswith(_ADVICE)]
    if len(lines) > _MESSAGE_LINES:
        lines[_MESSAGE_LINES - 8 : -8] = ["  ..."]
    return Raised("\n".join(lines), short_stack(traceback.extract_tb(error.__traceback__)), at=at)


def short_stack(frames: traceback.StackSummary) -> str:
    """The user's frames, and the innermost frames wherever they are."""
    users = [frame for frame in frames if is_users(frame.filename)]
    innermost = [] if users and users[-1] is frames[-1] else frames[-1:]
    kept = [frame for frame in frames if any(frame is other for other in (*users, *innermost))]
    text = "".join(traceback.format_list(kept[-_FRAMES:]))
    return "\n".join(_cut(line, 300) for line in text.splitlines() if line.strip(" ^~"))


def _cut(line: str, length: int) -> str:
    """Dynamo puts the cause at the end of a long line, after all the arguments."""
    return line if len(line) <= length else f"{line[: length // 2]} ... {line[-length // 2 :]}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
