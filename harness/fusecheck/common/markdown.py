"""Pieces of Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable, Iterator

_HARMLESS = re.compile(r"(?:[^\W_]|(?<=[^\W_])_|[ ,;()%+'-]|\.(?![^\W\d])|:(?= )|(?<=-)>)*")


def plain(text: str) -> str:
    """`text`, quoted as code if some of it could be taken for markup, a link or a mention."""
    return text if _HARMLESS.fullmatch(text) else code(text)


def code(text: str) -> str:
    ticks = _ticks(text, 1)
    return f"{ticks} {one_line(text)} {ticks}"


def fenced(text: str, language: str = "text") -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text.encode(errors='backslashreplace').decode()}\n{ticks}"


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def one_line(text: str) -> str:
    return " ".join(text.encode(errors="backslashreplace").decode().splitlines())


def within(texts: Iterable[str], length: int) -> Iterator[str]:
    """Yield as many texts as fit into `length`, counting a blank line after each."""
    for text in texts:
        if (length := length - len(text) - 2) < 0:
            return
        yield text


def _ticks(text: str, least: int) -> str:
    """A delimiter that `text` cannot close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
