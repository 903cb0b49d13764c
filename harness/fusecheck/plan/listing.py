"""A graph's ops with their arguments and layouts, as data from which a reproducer is written.

It holds no tensor's values, no name or line of the user's, and no text but torch's own words.
"""

import base64
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..common.files import from_plain_data

Size = int | str
"""A number, or a formula of the listing's dynamic sizes."""

INPUT, OUTPUT, OPAQUE = "input", "output", "opaque"
"""An opaque op is not torch's, so only its operands and results are listed."""
_SIZE_LIMIT = 256 << 20
SIZE_LETTERS = "nmkpq"
_NAME_OF_A_SIZE = re.compile(f"[{SIZE_LETTERS}][0-9]*")
_TORCHS_OP = re.compile(
    r"(aten|prims|_c10d_functional)\.((?!__)\w+|__(and|x?or|[lr]shift)__)\.(?!_)\w+"
    r"|higher_order\.(cond|flex_attention(_backward)?)"
    r"|operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|eq|ne|lt|le|gt|ge)",
    re.ASCII,
)
_TORCHS_WORD = re.compile(
    "none|tanh|floor|trunc|sum|avg|mean|prod|add|multiply|a?min|a?max|rand|randn|left|right|fro"
    "|constant|reflect|replicate|circular|valid|same|nearest|(bi|tri)?linear|bicubic|ij|xy"
    r"|cuda|cpu|m?T|real|imag|data|AUTO|TRITON|[a-zA-Z., ]+->[a-zA-Z. ]*"
)
_OPTIONS_WITH_WORDS = re.compile(r"bucket_\w+|\w+_backends")


@dataclass
class Tensor:
    dtype: str
    shape: list[Size]
    strides: list[Size]
    device: str
    requires_grad: bool = False
    storage: int | None = None
    """For an input that shares its memory, the position of the first input that lies in it."""
    offset: int = 0


@dataclass
class Node:
    """An argument is a number, a word, a list, or a dict whose one key tells its kind."""

    op: str
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    tensor: Tensor | None = None
    parts: list[Tensor] = field(default_factory=list)
    """The results of an opaque op that has several."""
    binds: dict[str, int | None] = field(default_factory=dict)
    """The sizes that it reads from data, each with its dimension, or None if it is the result."""
    writes: list[int] = field(default_factory=list)
    """The nodes whose memory it changes."""
    is_stored: bool = False
    """Whether Inductor gave its result a buffer."""

    @property
    def operands(self) -> list[int]:
        return list(dict.fromkeys(self.arguments_of_kind("node")))

    def arguments_of_kind(self, kind: str) -> Iterator[Any]:
        return _of_kind(kind, [self.args, *self.kwargs.values()])


@dataclass
class Listing:
    nodes: list[Node]
    functions: list[list[Node]] = field(default_factory=list)
    """The subgraphs that ops such as `cond` take."""
    sizes: dict[str, int] = field(default_factory=dict)
    """An example value for each dynamic size."""
    unbacked: list[str] = field(default_factory=list)
    checks: list[tuple[Size, str, Size]] = field(default_factory=list)
    """What the compiler knew about the sizes, such as `("n%4", "==", 0)`."""
    options: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    """The Inductor options that were not at their defaults."""
    dataflow: list[int] = field(default_factory=list)
    """The node of each op in `Graph.dataflow`."""
    ranks: int = 1
    """How many ranks take part in the graph's collectives."""

    def packed(self) -> str:
        """The listing as compressed text. Layers repeat, so it is far smaller than the code."""
        text = json.dumps(self, default=_filled_fields, separators=(",", ":"))
        return base64.b64encode(zlib.compress(text.encode())).decode()

    @classmethod
    def unpack(cls, packed: str) -> "Listing":
        """The inverse of `packed`. Raises ValueError if the text is damaged."""
        try:
            text = zlib.decompressobj().decompress(base64.b64decode(packed), _SIZE_LIMIT)
            listing = from_plain_data(json.loads(text), cls)
        except (zlib.error, RecursionError) as error:
            raise ValueError(str(error)) from None
        for nodes in (listing.nodes, *listing.functions):
            for position, node in enumerate(nodes):
                if not all(x in range(position) for x in (*node.operands, *node.writes)):
                    raise ValueError(f"op {position + 1} uses a result that is not made before it")
                if not listing.sizes.keys() >= node.binds.keys():
                    raise ValueError(f"op {position + 1} gives a size that is not listed")
        if not all(map(_NAME_OF_A_SIZE.fullmatch, listing.sizes)):
            raise ValueError("a size has a name that no capture gives")
        if not all(x in range(len(listing.nodes)) for x in listing.dataflow):
            raise ValueError("a launch computes an op that is not listed")
        return listing


def is_torchs_op(name: str) -> bool:
    """Whether `name` is one of torch's own ops, which a listing may hold by name."""
    return bool(_TORCHS_OP.fullmatch(name))


def is_torchs_word(text: str) -> bool:
    """Whether `text` is one of torch's own words. Any other may be a path or a secret."""
    return bool(_TORCHS_WORD.fullmatch(text))


def is_plain_option(name: str, value: object) -> bool:
    """Whether an option is safe to list. Most that take text name a folder or a program."""
    if not re.fullmatch(r"[\w.]+", name):
        return False
    if isinstance(value, str):
        return bool(_OPTIONS_WITH_WORDS.fullmatch(name) and re.fullmatch(r"[\w,]*", value))
    return value is None or type(value) in (bool, int, float)


def _of_kind(kind: str, value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and kind in value:
        yield value[kind]
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _of_kind(kind, part)


def _filled_fields(record: Any) -> dict[str, Any]:
    required = ("nodes", "shape", "strides", "storage")
    return {name: value for name, value in vars(record).items() if value or name in required}
