"""A finished script."""

from dataclasses import dataclass

from ..targets import DESCRIBED


@dataclass(frozen=True)
class Written:
    text: str
    shows: str
    """What it was seen to show, for the user."""


def way_to_run(device: str, scheduler: str) -> list[str]:
    """Advice on how to run the script, or none if plain `python` will do."""
    flags = f"--target {device} " * (device in DESCRIBED)
    if scheduler == "fixed":
        return [f"It takes the fixed scheduler: fusecheck run {flags}--scheduler fixed FILE"]
    return [
        f"With no GPU it runs on the CPU, whose code differs. Then use: fusecheck run {flags}FILE"
    ] * bool(flags)
