"""The folder with a model's `config.json`: the user's own, or the Hugging Face Hub's cache."""

import re
import subprocess
import sys
from pathlib import Path

from ...common.errors import UsageError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FETCH = "import sys, huggingface_hub as h; print(h.hf_hub_download(sys.argv[1], 'config.json'))"
_SECONDS_TO_FETCH = 60


def folder_of(path: str) -> Path:
    """A mistyped folder must not become a request, so a path into one that exists is no Hub id."""
    if (Path(path) / "config.json").is_file():
        return Path(path).resolve()
    if Path(Path(path).parts[0] if path else ".").exists() or not _HUB_ID.fullmatch(path):
        raise UsageError(f"there is no config.json in {path!r}: give the model's folder or Hub id")
    # This process keeps the Hub's library offline, so that vLLM can fetch nothing else.
    try:
        fetch = subprocess.run(
            [sys.executable, "-c", _FETCH, path],
            capture_output=True,
            text=True,
            timeout=_SECONDS_TO_FETCH,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"the Hub did not give the config.json of {path!r} in time") from None
    if fetch.returncode:
        errors = re.findall(r"^[\w.]*Error: (.*(?:\n.+|\n\n.+)?)", fetch.stderr, re.MULTILINE)
        cause = " ".join((errors[-1] if errors else fetch.stderr[-300:]).split())
        raise UsageError(
            f"{path!r} is no folder, and the Hub did not give its config.json: {cause}"
        )
    return Path(fetch.stdout.splitlines()[-1]).parent
