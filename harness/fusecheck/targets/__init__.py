"""Where code is generated and run. All but this, `gpus` and `description` run in the ranks."""

import os

from ..common.errors import UsageError, suggest
from .description import BUILT_IN, Description


class _Described(tuple[str, ...]):
    """Lists the built-in GPUs, and also contains any description file that `resolve` has passed."""

    def __contains__(self, target: object) -> bool:
        return super().__contains__(target) or (isinstance(target, str) and os.path.isabs(target))


DESCRIBED = _Described(BUILT_IN)
TARGETS = (*DESCRIBED, "cuda", "cpu")


def resolve(target: str | os.PathLike[str] | None) -> tuple[str | None, Description | None]:
    """The target's name, which for a file is its absolute path, and its GPU if it is described."""
    if target is None or target in ("cuda", "cpu"):
        return target and str(target), None
    if target in BUILT_IN:
        return str(target), Description.load(BUILT_IN[str(target)])
    text = str(target)
    if os.sep in text or text.endswith(".json") or os.path.isfile(text):
        return os.path.abspath(text), Description.load(text)
    raise UsageError(
        f"no target {text!r}{suggest(text.lower(), TARGETS)}\n"
        "A file from `fusecheck describe` is a target too."
    )
