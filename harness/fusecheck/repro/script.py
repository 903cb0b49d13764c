"""A cut as a Python script that needs only torch."""

import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..common.text import printable
from ..plan.listing import OPAQUE, is_plain_option
from .body import Body
from .cut import Cut
from .inputs import Inputs
from .spelling import Speller, formula, names_in, tidy

_RELATIONS = "==", "!=", "<", "<=", ">", ">="
# What a script needs before it can use a name, and in this order.
_IMPORTS = {
    r"\boperator\.": "import operator",
    r"\bdist\.": "import torch.distributed as dist",
    r"\bF\.": "import torch.nn.functional as F",
    r"\.checkpoint\(": "import torch.utils.checkpoint",
    r"\bprims\.": "from torch._inductor import inductor_prims  # It adds Inductor's prims.",
    r"\bmetrics\.": "from torch._inductor import metrics",
    r"\bFakeStore\b": "from torch.testing._internal.distributed.fake_pg import FakeStore",
}
_COMPILE = "compiled = torch.compile(fn, fullgraph=True, options=options)"


@dataclass(frozen=True)
class Script:
    """`fn`, `inputs` and `options`. What is done with them follows in `text`."""

    definitions: str
    ranks: int
    has_gradients: bool

    def text(
        self,
        remarks: Iterable[str],
        main: Sequence[str],
        helpers: Sequence[str] = (),
        needs_values: bool = False,
    ) -> str:
        """Unless it `needs_values` from its collectives, the other ranks are only pretended."""
        if self.ranks > 1 and needs_values:
            remarks = [*remarks, f"Start it with torchrun --nproc-per-node {self.ranks}."]
            choose = 'if device == "cuda": torch.cuda.set_device(dist.get_node_local_rank())'
            main = [choose, "dist.init_process_group()", *main]
        elif self.ranks > 1:
            group = f"store=FakeStore(), rank=0, world_size={self.ranks}"
            main = [f'dist.init_process_group("fake", {group})', *main]
        ending = [*helpers, 'if __name__ == "__main__":', *_indented([_COMPILE, *main])]
        code = "\n".join([self.definitions, "", *ending])
        imports = [line for sign, line in _IMPORTS.items() if re.search(sign, code)]
        spaces = [f"{x} = torch.ops.{x}" for x in ("aten", "prims") if re.search(rf"\b{x}\.", code)]
        comments = [f"# {line}" for x in remarks for line in textwrap.wrap(printable(x), 98)]
        return "\n".join([*comments, "import torch", *imports, "", *spaces, code, ""])


def script_of(cut: Cut) -> Script:
    """Raises ValueError if the listing is damaged."""
    listing, nodes = cut.listing, [cut.listing.nodes[at] for at in cut.kept]
    tensors = [x for at in (*cut.kept, *cut.inputs) if (x := listing.nodes[at].tensor)]
    device = "cuda" if any(tensor.device == "cuda" for tensor in tensors) else "cpu"
    from_data = {size for node in nodes for size in node.binds}
    body = Body(listing, device)
    needed = [size for size in _sizes_used(cut) if size not in from_data]
    inputs = Inputs(cut, Speller(listing.sizes, device, str, str), needed)
    checks = _Checks(cut)
    opening = [*inputs.opening, *checks.once_bound(inputs.bound)]
    ends = sorted({cut.resolved(x) for x in cut.ends}.intersection(cut.kept))
    returned = [x for x in ends if _is_returned(cut, x)]
    lines = body.lines(
        listing.nodes, cut.kept, inputs.names, returned, cut.resolved, checks.once_bound
    )
    options = {
        name: value
        for name, value in listing.options.items()
        if name in cut.options and is_plain_option(name, value)
    }
    parameters = ", ".join(inputs.parameters)
    choice = '"cuda" if torch.cuda.is_available() else ' * (device == "cuda")
    definitions = [
        f'device = {choice}"cpu"',
        tidy(f"options = {options!r}"),
        "",
        *body.stand_ins,
        f"def fn({parameters}):",
        *_indented(_without_unused_sizes([*opening, *lines], inputs.bound)),
        "",
        "def inputs():",
        *_indented([*inputs.making, f"return [{parameters}]"]),
    ]
    text = "\n".join(definitions)
    return Script(text, listing.ranks if "dist.group" in text else 1, "requires_grad" in text)


class _Checks:
    def __init__(self, cut: Cut) -> None:
        self._examples, self._bound = cut.listing.sizes, set[str]()
        self._waiting = [cut.listing.checks[at] for at in cut.checks]

    def once_bound(self, sizes: Collection[str]) -> list[str]:
        """The checks that can be written now that these sizes have names."""
        self._bound.update(sizes)
        ready = [x for x in self._waiting if self._bound >= {*names_in(x[0]), *names_in(x[2])}]
        self._waiting = [x for x in self._waiting if x not in ready]
        return [
            f"torch._check({formula(left, self._examples)} {is_} {formula(right, self._examples)})"
            for left, is_, right in ready
            if is_ in _RELATIONS
        ]


def _sizes_used(cut: Cut) -> Iterator[str]:
    listing = cut.listing
    nodes = [listing.nodes[at] for at in cut.kept]
    seen = set[int]()
    for node in nodes:
        for number in set(node.arguments_of_kind("function")) - seen:
            seen.add(number)
            nodes += listing.functions[number]
        sizes = [*node.arguments_of_kind("size")]
        if node.op == OPAQUE:
            sizes += (size for x in (node.tensor, *node.parts) if x for size in x.shape)
        inner = {size for x in seen for part in listing.functions[x] for size in part.binds}
        yield from (x for size in sizes for x in names_in(size) if x not in inner)


def _is_returned(cut: Cut, position: int) -> bool:
    """An op that only writes is a statement, unless the graph itself returned its result."""
    nodes = cut.listing.nodes
    node = nodes[position]
    if node.writes or node.binds:
        return bool(node.tensor) and (position in nodes[-1].operands or not node.writes)
    users = [at for at, x in enumerate(nodes) if position in x.operands]
    has_tensors = node.parts or any(nodes[at].op == "operator.getitem" for at in users)
    return bool(node.tensor or (has_tensors and set(users).isdisjoint(cut.kept)))


def _without_unused_sizes(lines: Sequence[str], sizes: Collection[str]) -> list[str]:
    unused = {x for x in sizes if len(re.findall(rf"\b{x}\b", "\n".join(lines))) == 1}
    return [line for line in lines if line.partition(" = ")[0] not in unused]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
