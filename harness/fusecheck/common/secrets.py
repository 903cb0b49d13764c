"""Keeping tokens, keys and passwords that the user passed out of what we print and save."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(token|key|key_?id|secret|passw(or)?d|passphrase|pwd|credentials?|auth|authorization|cookie"
    r"|signature|dsn|(\b|_)(pass|pat|sas|sig))$",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(
    r"""([\w.-]+)["']?\s*[=:]\s*(?=(?:"([^"]*)"|'([^']*)'|(?:Bearer |Basic )?([^\s,&;}\]"']+)))"""
)
_IN_URL = re.compile(r"://(?:[^/@:\s]*:)?([^/\s]+)@")
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|(?:sk|glpat|nvapi|xox[a-z])-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|(?:gh[pousr]|github_pat|wandb_v1)_\w{16,}|AIza[\w-]{30,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
)
_HARMLESS = re.compile(r"\d{1,5}|true|false|none|", re.IGNORECASE)
_LONG = 8
"""A shorter secret is hidden only as a whole word, since it may be a part of other words."""


def find(words: Sequence[str]) -> frozenset[str]:
    """The secrets on a command line: `--hub-token X`, `wandb.key=X`, `https://me:X@host`."""
    found = [secret for word in words for secret in _within(word)]
    for flag, value in itertools.pairwise(words):
        if flag.startswith("-") and "=" not in flag and not value.startswith("--"):
            found += [value] * _is_secret_name(flag)
    return frozenset(secret for secret in found if not _HARMLESS.fullmatch(secret))


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = re.escape(secret)
        text = re.sub(pattern if len(secret) >= _LONG else rf"(?<!\w){pattern}(?!\w)", HIDDEN, text)
    return text


def _within(word: str) -> Iterator[str]:
    name, _, value = word.partition("=")
    if _is_secret_name(name):
        yield value.strip("'\"")
    for name, *values in _ASSIGNMENT.findall(word):
        if _is_secret_name(name):
            yield "".join(values)
    yield from _IN_URL.findall(word)
    yield from _KNOWN_SHAPES.findall(word)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.replace("-", "_")))
