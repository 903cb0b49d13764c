"""The torch releases that are tested, and where their environments live. Needs only Python."""

import os
from pathlib import Path

RELEASES = ("2.8", "2.9", "2.11", "2.14", "2.16")
DEFAULT = "2.11"

CHECKOUT = Path(__file__).resolve().parents[1]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusecheck"
ENVIRONMENTS = Path(os.environ.get("FUSECHECK_ENVS") or _CACHE / "envs").absolute()
