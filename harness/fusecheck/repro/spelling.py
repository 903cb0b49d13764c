"""A listed op as Python, the way a person would write it.

A listing may come from a saved plan, so nothing of it becomes code without being checked here.
"""

import ast
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..common.formulas import evaluate
from ..plan.listing import Node, Size, is_torchs_word

_END, _FLEX_ARGUMENTS = 2**63 - 1, 7
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "mm": "@",
    "lshift": "<<",
    "rshift": ">>",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "and_": "&",
    "or_": "|",
    "xor": "^",
    "bitwise_and": "&",
    "bitwise_or": "|",
}
# The ATen ops that are methods of a tensor, with the same arguments.
_METHODS = re.compile(
    "abs|amax|amin|any|argmax|argmin|bmm|clamp(_min|_max)?|clone|copy_|cos|cumsum|erf|exp|expand"
    "|flip|floor|gather|log|log1p|logical_(and|not|or)|maximum|mean|minimum|neg|permute|reciprocal"
    "|relu|repeat|reshape|round|rsqrt|sigmoid|sign|sin|split|split_with_sizes|sqrt|squeeze|sum|tanh"
    "|unsqueeze"
)
_VIEWS = re.compile(r"aten\.(reshape|view|permute|(un)?squeeze|expand|slice|select|alias)\.\w+")
_FUNCTIONS = re.compile("addmm|cat|full|var_mean|where")
_CONSTANTS = re.compile(
    r"(u?int|b?float|complex)\d\w*|bool|strided|[a-z]+_format|channels_last(_3d)?", re.ASCII
)
_DEFAULT_KEYWORDS = {"layout": {"torch": "strided"}, "pin_memory": False}


def identifier(text: object) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"(?!__)[A-Za-z_]\w*", text, re.ASCII):
        raise ValueError(f"{text!r:.40} is no name")
    if keyword.iskeyword(text):
        raise ValueError(f"{text!r} is no name")
    return text


def formula(size: Size, examples: Mapping[str, int]) -> str:
    if isinstance(size, int):
        return str(size)
    example(size, examples)
    return ast.unparse(ast.parse(size.strip(), mode="eval"))


def example(size: Size, examples: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else round(evaluate(size, examples))


def names_in(size: Size) -> list[str]:
    return [] if isinstance(size, int) else re.findall(r"\b[A-Za-z_]\w*\b(?!\()", size)


def short_name(node: Node) -> str:
    """The op without its namespace and overload."""
    parts = node.op.split(".")
    return parts[1] if len(parts) == 3 and parts[0] != "torch" else parts[-1]


def is_view(node: Node) -> bool:
    return bool(_VIEWS.fullmatch(node.op))


def tidy(expression: str) -> str:
    """Without the brackets that are not needed."""
    return ast.unparse(ast.parse(expression)).replace("'", '"')


class Speller:
    def __init__(
        self,
        examples: Mapping[str, int],
        device: str,
        operand: Callable[[int], str],
        function: Callable[[int], str],
    ) -> None:
        self._examples, self._device = examples, device
        self._operand, self._function = operand, function

    def call(self, node: Node) -> str:
        space, name = node.op.partition(".")[0], short_name(node)
        args = [self.argument(x) for x in node.args]
        keywords = [
            f"{identifier(key)}={self.argument(value)}"
            for key, value in node.kwargs.items()
            if _DEFAULT_KEYWORDS.get(key, ...) != value
        ]
        is_on_tensor = bool(node.args) and isinstance(node.args[0], dict) and "node" in node.args[0]
        if space in ("aten", "operator") and not keywords:
            if name in _OPERATORS and len(args) == 2:
                return f"({args[0]}) {_OPERATORS[name]} ({args[1]})"
            if subscript := self._subscript(name, node.args[1:]):
                assigned = f" = {args[2]}" if name == "setitem" else ""
                return f"({args[0]})[{subscript}]{assigned}"
        if node.op == "prims.convert_element_type.default":
            return f"({args[0]}).to({args[1]})"
        if name == "iota" and (node.kwargs.get("start"), node.kwargs.get("step")) == (0, 1):
            kind = (x for x in keywords if x.startswith(("dtype=", "device=")))
            return f"torch.arange({', '.join([*args, *kind])})"
        if node.op == "prims.rev.default":
            return f"({args[0]}).flip({args[1]})"
        if node.op == "getattr":
            return f"({args[0]}).{identifier(node.args[1])}"
        if space == "method" or (space == "aten" and is_on_tensor and _METHODS.fullmatch(name)):
            return f"({args[0]}).{name}({', '.join([*args[1:], *keywords])})"
        if name == "tag_activation_checkpoint":
            return f"torch.utils.checkpoint.checkpoint({', '.join(args)}, use_reentrant=False)"
        if node.op == "higher_order.flex_attention" and len(args) > _FLEX_ARGUMENTS:
            return f"torch.ops.{node.op}({', '.join(self._flex_arguments(node.args))})"
        if node.op == "higher_order.cond":
            return f"torch.cond({', '.join(args)})"
        return f"{_callee(node.op, space, name)}({', '.join([*args, *keywords])})"

    def argument(self, value: Any) -> str:
        match value:
            case None | bool() | int() | float():
                return repr(value)
            case str() if is_torchs_word(value):
                return repr(value)
            case list():
                return f"[{', '.join(map(self.argument, value))}]"
            case {"node": int(position)}:
                return self._operand(position)
            case {"size": str(size)}:
                return formula(size, self._examples)
            case {"torch": str(name)} if _CONSTANTS.fullmatch(name):
                return f"torch.{name}"
            case {"device": kind}:
                return self.device(kind)
            case {"float": "inf" | "-inf" | "nan" as word}:
                return f"float({word!r})"
            case {"tuple": list(parts)}:
                return f"({''.join(f'{self.argument(x)}, ' for x in parts)})"
            case {"slice": [_, _, _] as parts}:
                return f"slice({', '.join(map(self.argument, parts))})"
            case {"dict": list(pairs)}:
                items = (f"{identifier(key)!r}: {self.argument(x)}" for key, x in pairs)
                return f"{{{', '.join(items)}}}"
            case {"ellipsis": None}:
                return "..."
            case {"group": int()}:
                return "dist.group.WORLD.group_name"
            case {"function": int(number)}:
                return self._function(number)
        raise ValueError(f"{value!r:.40} is no argument of an op")

    def device(self, kind: str) -> str:
        return "device" if kind == self._device else repr(identifier(kind))

    def _flex_arguments(self, args: Sequence[Any]) -> list[str]:
        """Tracing has made arguments of what the two functions capture, and would do so again."""
        *tensors, score, mask, scale, options, for_score, for_mask = args

        def capturing(function: Any, captured: Any) -> str:
            name, extra = self.argument(function), self.argument(captured)
            return name if extra == "()" else f"lambda *at: {name}(*at, *{extra})"

        *tables, condition = mask["tuple"]
        blocks = f"({', '.join([*map(self.argument, tables), capturing(condition, for_mask)])})"
        settings = map(self.argument, (scale, options))
        return [*map(self.argument, tensors), capturing(score, for_score), blocks, *settings]

    def _subscript(self, name: str, args: Sequence[Any]) -> str | None:
        if name in ("getitem", "setitem"):
            return self._index(args[0])
        if name not in ("slice", "select") or not args or args[0] not in range(8):
            return None
        before = ":, " * args[0]
        if name == "select":
            return before + self.argument(args[1])
        start, stop, step = [*args[1:], None, None, None][:3]
        bounds = [start or None, None if stop == _END else stop, None if step == 1 else step]
        return before + self._index({"slice": bounds})

    def _index(self, index: Any) -> str:
        match index:
            case {"slice": [_, _, _] as parts}:
                return ":".join("" if x is None else self.argument(x) for x in parts)
            case {"tuple": [_, _, *_] as parts}:
                return ", ".join(map(self._index, parts))
        return self.argument(index)


def _callee(op: str, space: str, name: str) -> str:
    if space == "aten" and _FUNCTIONS.fullmatch(name):
        return f"torch.{name}"
    if space in ("torch", "operator"):
        return op.replace("torch.nn.functional.", "F.")
    return ("" if space in ("aten", "prims") else "torch.ops.") + op.removesuffix(".default")
