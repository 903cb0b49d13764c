"""What happens when a fix itself fails: the code stays stock's, and the user is told."""

import os
import warnings

STRICT_VARIABLE = "FUSECHECK_STRICT"


class FixFailed(RuntimeError):
    """Raised in place of the warning if FUSECHECK_STRICT is 1."""


def is_strict() -> bool:
    return os.environ.get(STRICT_VARIABLE) == "1"


def report(what: str, cause: BaseException | None = None) -> None:
    if isinstance(cause, FixFailed):
        raise cause
    if cause is not None:  # Triton's errors quote the kernel first, and end with the reason.
        reason = str(cause).strip().rpartition("\n")[2]
        what += f" ({type(cause).__name__}: {reason})"
    if is_strict():
        raise FixFailed(what) from cause
    warnings.warn(f"fusecheck: {what}", stacklevel=2)
