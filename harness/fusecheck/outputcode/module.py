"""The kernels that a module of output code defines, and the statements of its functions.

It is read line by line, so that an excerpt with parts cut out gives all that it still holds.
"""

import ast
import functools
import re
from dataclasses import dataclass, replace

_DEFINITION = re.compile(r"(\w+) = async_compile\.(\w+)\(")
_FUNCTION = re.compile(r"( *)def (\w+)\((?:self, )?([\w, =]*)")
_LAUNCH = re.compile(r"([\w.]+\.run|extern_kernels\.\w+|torch\.ops\.[\w.]+|cpp_fused\w*)\(")
_AFTER_KERNELS = re.compile(
    r"\s*(def call\(|def partition_|async_compile\.wait\(|\w+\.run\(|cpp_fused\w*\()"
)
_BLOCK = re.compile(r"(with|if|elif|else|while|for|try|finally|class|import|from|raise)\b|[#@]")
_FEW_TOKENS = re.compile(r"if (s\d{1,9} <= [1-9]\d{0,8}):")
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    text: str
    side: tuple[ast.expr, bool] | None = None
    """Within the fixed scheduler's branch on the number of tokens: its test, and the outcome."""


@dataclass
class Function:
    parameters: list[str]
    body: list[Statement]
    """Flattened: the blocks of `with`, `if` and `while` are each taken once."""
    has_gaps: bool = False
    """Whether a line of it could not be read."""

    @property
    def returns(self) -> bool:
        return any(isinstance(statement.node, ast.Return) for statement in self.body)


class OutputModule:
    def __init__(self, code: str) -> None:
        self.kernels: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        """The comment above each kernel that lists its ATen ops."""
        self.functions: dict[str, Function] = {}
        self.cpp_pointers: dict[str, list[str]] = {}
        self.is_cut = self.has_ellipsis = False
        # A web page collapses runs of blanks. A function then ends with its `return`.
        self._is_indented = "\n  " in code
        self._lines = code.split("\n")
        self._read()

    def _read(self) -> None:
        lines, at = self._lines, 0
        loose = Function([], [])  # The statements of an excerpt that has lost its `def`.
        function, depth, labels = loose, -1, ""
        side, depth_of_branch = None, 0
        while at < len(lines):
            line, at = lines[at], at + 1
            text = line.strip()
            if not text or text[0] == "#":
                labels = text if "Original ATen: [" in text else labels
                continue
            indent = len(line) - len(line.lstrip())
            if side and text == "else:":
                side = side[0], False
            elif side and indent <= depth_of_branch and (self._is_indented or not side[1]):
                side = None
            if branch := _FEW_TOKENS.fullmatch(text):
                # Without indents the second side has no end, so it must be the one that runs.
                test = ast.parse(branch[1] if self._is_indented else "0", mode="eval").body
                side, depth_of_branch = (test, True), indent
            elif text.strip(".…[] ") == "":
                self.is_cut = self.has_ellipsis = True
            elif defined := _DEFINITION.match(text):
                self.cpp_pointers[defined[1]] = re.findall(r"([\w:]+)\*'", text)
                at = self._read_kernel(defined[1], defined[2], text, at)
                self.labels[defined[1]], labels = labels, ""
            elif (line if self._is_indented else text).startswith(("@triton", "def triton_")):
                name, at = self._read_plain_kernel(at - 1)
                self.labels[name] = labels
            elif header := _FUNCTION.match(line):
                function, depth = Function(re.findall(r"\w+", header[3]), []), len(header[1])
                self.functions[header[2]] = function
            elif not _BLOCK.match(text):
                if self._is_indented and indent <= depth:
                    function, depth = loose, -1
                if statement := parse_statement(text):
                    function.body.append(replace(statement, side=side) if side else statement)
                function.has_gaps |= not statement and bool(_LAUNCH.search(text))
                if not self._is_indented and text.startswith("return"):
                    function = loose
        if "call" not in self.functions:
            self.is_cut = True
            partitions = [name for name in self.functions if name.startswith("partition_")]
            calls = filter(None, (parse_statement(f"{name}()") for name in partitions))
            self.functions["call"] = Function([], [*loose.body, *calls])

    def _read_plain_kernel(self, start: int) -> tuple[str, int]:
        """From 2.16 a kernel may be a function of the module, not a string in it."""
        lines, name, end = self._lines, "", start
        while end < len(lines):
            line = lines[end]
            is_outside = line[:1] not in ("", " ", ".")
            if not self._is_indented:
                is_outside = line.lstrip().startswith(
                    ("def ", "@", "# ", "async_compile", "class ")
                )
            if ".run(" in line or (name and is_outside):
                break
            if header := _FUNCTION.match(line):
                name = name or header[2]
            if line.strip() == "...":
                self.is_cut = self.has_ellipsis = True
            end += 1
        self.kernels[name] = "\n".join(lines[start:end]).rstrip()
        return name, max(end, start + 1)

    def _read_kernel(self, name: str, language: str, first: str, start: int) -> int:
        lines = self._lines
        if language.endswith("multi_kernel"):
            end = next(
                (i for i in range(start, len(lines)) if lines[i].lstrip().startswith("]")), start
            )
            choices = re.findall(r"\w+", " ".join(lines[start:end]))
            self.kernels[name] = "\n".join(self.kernels.get(choice, "") for choice in choices)
            return end
        end = start
        while first.count("'''") == 1 and end < len(lines):
            line = lines[end]
            if "'''" in line and "\\'''" not in line and "async_compile" not in line:
                self.kernels[name] = "\n".join(lines[start:end])
                return end + 1
            if (
                "async_compile" in line or ".run(" in line or "def " in line or "cpp_" in line
            ) and (_DEFINITION.match(line.strip()) or _AFTER_KERNELS.match(line)):
                break
            end += 1
        self.kernels[name], self.is_cut = "\n".join(lines[start:end]), True
        self.has_ellipsis |= any(line.strip() in ("...", "…") for line in lines[start:end])
        return end


@functools.lru_cache(maxsize=2048)
def parse_statement(text: str) -> Statement | None:
    """`a = b; del b` is two statements, which come back as one block."""
    if len(text) > _LONGEST_LINE:
        return None
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        launch = _LAUNCH.search(text)  # A launch whose arguments were cut off.
        stub = launch and f"{launch[1]}()" != text and parse_statement(f"{launch[1]}()")
        return Statement(stub.node, text) if stub else None
    if not body:
        return None
    return Statement(body[0] if len(body) == 1 else ast.If(ast.Constant(True), body, []), text)
