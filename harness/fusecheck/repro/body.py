"""The statements of a script's function: its ops, in their order, several to a line."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

from ..plan.listing import INPUT, OPAQUE, OUTPUT, Listing, Node, Tensor
from .spelling import Speller, formula, identifier, is_view, names_in, short_name, tidy

_WIDTH = 84
_RESERVED = {*dir(builtins), *keyword.kwlist, "torch", "aten", "prims", "dist", "device", "fn"}


class Body:
    """`stand_ins` has the definitions that replace the ops which are not torch's."""

    def __init__(self, listing: Listing, device: str) -> None:
        self._listing, self._device = listing, device
        self._taken = {*_RESERVED, *listing.sizes}
        self.stand_ins: list[str] = []

    def fresh_name(self, stem: str) -> str:
        stem = stem.strip("_").rpartition("_")[2] if len(stem) > 12 else stem.strip("_")
        names = (f"{stem}{number or ''}" for number in range(len(self._taken) + 1))
        self._taken.add(name := next(x for x in names if x not in self._taken))
        return identifier(name)

    def lines(
        self,
        nodes: Sequence[Node],
        kept: Sequence[int],
        inputs: Mapping[int, str],
        returned: Sequence[int],
        resolved: Callable[[int], int] = int,
        after_binding: Callable[[Collection[str]], list[str]] = lambda names: [],
    ) -> list[str]:
        operands = {at: [*map(resolved, nodes[at].arguments_of_kind("node"))] for at in kept}
        uses = Counter([*returned, *(x for at in kept for x in operands[at])])
        texts, statements = dict(inputs), list[tuple[int | None, str]]()

        movable, has_writes = set[int](), any(nodes[at].writes for at in kept)

        def define(number: int) -> str:
            name = self.fresh_name("body")
            statements.extend((None, line) for line in self._function(name, number))
            return name

        def inlined(spell: Callable[[], str], used: Sequence[int]) -> str:
            """Views aside, only the statement just before is taken in, to keep the ops' order."""
            for operand in (x for x in reversed(used) if uses[x] == 1):
                places = (at for at, (made, _) in enumerate(statements) if made == operand)
                at = next(places, None)
                if at is not None and (at == len(statements) - 1 or operand in movable):
                    name, texts[operand] = texts[operand], statements[at][1]
                    if len(tidy(spell())) > _WIDTH:
                        texts[operand] = name
                    else:
                        del statements[at]
                        self._taken.discard(name)
            return tidy(spell())

        functions: dict[int, str] = {}
        speller = Speller(
            self._listing.sizes, self._device, lambda x: texts[resolved(x)], functions.__getitem__
        )
        for position in kept:
            node = nodes[position]
            functions |= {x: define(x) for x in node.arguments_of_kind("function")}
            if node.op == OPAQUE:
                text = self._call_of_stand_in(node, nodes, speller)
            else:
                text = inlined(partial(speller.call, node), operands[position])
            if node.binds:
                texts[position] = name = self._name_of_binder(node)
                sizes = (f"{x} = {name}.shape[{at}]" for x, at in node.binds.items() if x != name)
                lines = [f"{name} = {text}", *sizes, *after_binding(node.binds)]
                statements += ((None, line) for line in lines)
            elif not uses[position]:
                statements.append((None, text))
            elif re.fullmatch(r"\w+\[\d+\]", text) and not nodes[node.operands[0]].tensor:
                texts[position] = text
            else:
                is_alone = all(x in movable or texts[x].isidentifier() for x in operands[position])
                movable.update([position] * (is_view(node) and is_alone and not has_writes))
                texts[position] = self.fresh_name(_stem(node))
                statements.append((position, text))

        def as_list() -> str:
            parts = (texts[x] if nodes[x].tensor else f"*({texts[x]})" for x in returned)
            return f"[{', '.join(parts)}]"

        results = inlined(as_list, returned)
        lines = [text if at is None else f"{texts[at]} = {text}" for at, text in statements]
        return [*lines, f"return {results}"]

    def _name_of_binder(self, node: Node) -> str:
        own = [identifier(name) for name, place in node.binds.items() if place is None]
        return own[0] if own else self.fresh_name(_stem(node))

    def _function(self, name: str, number: int) -> Iterator[str]:
        nodes = self._listing.functions[number]
        inputs = {at: self.fresh_name("arg") for at, x in enumerate(nodes) if x.op == INPUT}
        kept = [at for at, node in enumerate(nodes) if node.op not in (INPUT, OUTPUT)]
        *lines, last = self.lines(nodes, kept, inputs, [*nodes[-1].arguments_of_kind("node")])
        yield f"def {name}({', '.join(inputs.values())}):"
        results = last.removeprefix("return [").removesuffix("]")
        ending = f"return {results}" + "," * bool(nodes[-1].kwargs.get("is_sequence"))
        yield from (f"    {line}" for line in (*lines, ending))

    def _call_of_stand_in(self, node: Node, nodes: Sequence[Node], speller: Speller) -> str:
        """It has the op's operands, results and writes, which is all that the compiler sees."""
        name, examples = self.fresh_name("custom_op"), self._listing.sizes
        operands = {at: x for at in node.operands if (x := nodes[at].tensor)}
        tensors = {f"x{number}": x for number, x in enumerate(operands.values())}
        results = [node.tensor] if node.tensor else node.parts
        sizes = sorted({name for x in results for size in x.shape for name in names_in(size)})
        written = [x for x, at in zip(tensors, operands, strict=True) if at in node.writes]

        def filled(result: Tensor) -> str:
            shape = ", ".join(formula(size, examples) for size in result.shape)
            dtype = f"dtype=torch.{identifier(result.dtype)}"
            if near := [x for x, given in tensors.items() if given.device == result.device]:
                return f"{near[0]}.new_ones([{shape}], {dtype})"
            return f"torch.ones([{shape}], {dtype}, device={speller.device(result.device)})"

        def changed(name: str) -> str:
            can_add = not tensors[name].dtype.startswith(("float8", "bool"))
            return f"{name}.add_(1)" if can_add else f"{name}.fill_(1)"

        parameters = [*(f"{x}: torch.Tensor" for x in tensors), *(f"{x}: int" for x in sizes)]
        kinds = ", ".join(["torch.Tensor"] * len(results))
        returns = f"tuple[{kinds}]" if len(results) > 1 else kinds or "None"
        self.stand_ins += [
            f"def fake_{name}({', '.join(parameters)}) -> {returns}:",
            *(f"    {changed(x)}" for x in written),
            f"    return {', '.join(map(filled, results)) or None}",
            "",
            tidy(
                f"{name} = torch.library.custom_op('repro::{name}_{len(tensors)}_{len(results)}', "
                f"fake_{name}, mutates_args={written})"
            ),
            f"{name}.register_fake(fake_{name})",
            "",
        ]
        arguments = (speller.argument({"node": at}) for at in operands)
        call = f"{name}({', '.join([*arguments, *sizes])})"
        return f"[{call}]" if node.parts and len(results) == 1 else call


def _stem(node: Node) -> str:
    name = short_name(node)
    return {"convert_element_type": "cast", "to": "cast", "getitem": "part"}.get(name, name)
