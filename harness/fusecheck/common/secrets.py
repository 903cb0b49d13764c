"""Keeping tokens, keys and passwords that the user passed out of what we print and save."""

import itertools
import json
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(tokens?|keys?|key_?id|secret|passw(or)?d|passphrase|pwd|credentials?|auth|authorization"
    r"|cookie|signature|dsn|webhook(_url)?|(\b|_)(pass|pat|sas|sig))$",
    re.IGNORECASE,
)
_ORDINARY_NAME = re.compile(
    r"(text|input|label|target|sort|column|prompt|image|json)_keys?$"
    r"|(\b|_)(eos|bos|pad|unk|sep|cls|mask|special)_tokens?$"
)
_ASSIGNMENT = re.compile(
    r"""([\w.-]+)["']?\s*[=:]\s*"""
    r"""(?=\[?(?:"([^"]*)"|'([^']*)'|(?i:bearer |basic |token )?([^\s,&;}\]"']+)))"""
)
_IN_URL = re.compile(r"://(?:[^/@:\s]*:(?!\d+/)([^\s]+)|([^/:\s]+))@|hooks\.slack\.com/(\S+)")
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|(?:sk|glpat|nvapi|xox[a-z])-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|(?:gh[pousr]|github_pat|wandb_v1)_\w{16,}|AIza[\w-]{30,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
)
_HARMLESS = re.compile(r"true|false|none|", re.IGNORECASE)
_COUNTS = re.compile(r"[\d\s,._()\[\]]+(e\d+|[kmbt])?", re.IGNORECASE)
_LONG = 8
"""A shorter secret is hidden only as a whole word, since it may be a part of other words."""


def find(words: Sequence[str]) -> frozenset[str]:
    """The secrets on a command line: `--hub-token X`, `wandb.key=X`, `https://me:X@host`."""
    named = [pair for word in words for pair in _assignments(word)]
    for name, value in itertools.pairwise(words):
        is_option = name.startswith("-") or name.isupper() or "." in name
        named += [(name, value)] * (is_option and "=" not in name and not value.startswith("--"))
    found = {value for name, value in named if _is_secret(name.replace("-", "_"), value)}
    for word in words:
        found.update(map("".join, _IN_URL.findall(word)), _KNOWN_SHAPES.findall(word))
    return frozenset(found)


def hide(text: str, secrets: Iterable[str]) -> str:
    """Hide the secrets in `text`, also as an error's message or a URL would spell them."""
    quote = urllib.parse.quote
    forms = {
        y
        for x in secrets
        for y in (x, repr(x)[1:-1], json.dumps(x)[1:-1], quote(x, "", errors="replace"))
    }
    for form in sorted(forms, key=len, reverse=True):
        pattern = re.escape(form)
        text = re.sub(pattern if len(form) >= _LONG else rf"(?<!\w){pattern}(?!\w)", HIDDEN, text)
    return text


def _assignments(word: str) -> Iterator[tuple[str, str]]:
    name, _, value = word.partition("=")
    yield name, value.strip("'\"")
    yield from ((name, "".join(values)) for name, *values in _ASSIGNMENT.findall(word))


def _is_secret(name: str, value: str) -> bool:
    is_plural = name.lower().endswith("s")
    is_count = _COUNTS.fullmatch(value) if is_plural else value.isdigit() and len(value) < 6
    is_plain = is_count or _HARMLESS.fullmatch(value) or _ORDINARY_NAME.search(name)
    return not is_plain and bool(_SECRET_NAME.search(name))
