"""The examples in README.md and docs/. CONTRIBUTING.md lists the marks that they can carry."""

import ast
import re
import shlex
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>[^\n]*?) -->\n)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
_LANGUAGES = {"bash": "sh", "shell": "sh", "py": "python"}
# They install packages, or run this repository's own tests, as CI does by itself.
_LEFT_TO_CI = re.compile(r"\b(pip|uvx?|nox) |with_torch\.py|\.ci/run|pytest .*\bsuites\b")


@dataclass
class Block:
    page: Path
    line: int
    language: str
    code: str
    mark: str

    @property
    def is_run(self):
        return not re.fullmatch(r"not run: .+", self.mark)

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@dataclass
class Command:
    text: str
    words: list[str]
    is_run: bool
    status: int


def blocks(page, language=None):
    text = page.read_text()
    found = (
        Block(
            page,
            text.count("\n", 0, match.start("code")),
            _LANGUAGES.get(match["language"], match["language"]),
            textwrap.dedent(match["code"]),
            match["mark"] or "",
        )
        for match in _BLOCK.finditer(text)
    )
    return [block for block in found if language in (None, block.language)]


def commands(block):
    def is_marked(kind, line):
        return any(text in line for text in re.findall(rf"\b{kind}: ([^;]+)", block.mark))

    for line in block.code.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            left_out = is_marked("skip", line) or _LEFT_TO_CI.search(shlex.join(words) + " ")
            yield Command(line, words, block.is_run and not left_out, int(is_marked("fails", line)))


def follow_example(page, folder):
    """Records and then passes the test of a page that needs another package. Its golden file."""
    (example,) = blocks(ROOT / "docs" / page, "python")
    (folder / "test_example.py").write_text(example.code)
    for update in (["--update-golden"], []):
        command = [sys.executable, "-m", "pytest", "--fusion-target=h100", *update]
        subprocess.run(command, cwd=folder, check=True)
    (golden,) = folder.glob("golden/*/*.txt")
    return golden.read_text()


def as_test_module(block):
    """A block with tests stands as it is. Any other becomes the body of one."""
    tree = ast.parse(block.code)
    earlier = [b for b in blocks(block.page, "python") if b.line < block.line and b.is_run]
    definitions = [
        ast.unparse(node)
        for other in earlier
        for node in ast.parse(other.code).body
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
        and not getattr(node, "name", "").startswith("test_")
    ]
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    if any(function.name.startswith("test_") for function in functions):
        body = block.code
        if "import " in body and not earlier:  # It presents itself as a whole file.
            return body
    else:
        lines = [block.code]
        if re.search(r"\bplan\b", block.code) and not re.search(r"^plan =", block.code, re.M):
            lines.insert(0, "plan = fusion.run(norm_quant, world_size=4, scheduler=scheduler)")
        if "fusion.run" not in block.code:
            workloads = (f.name for f in functions if ast.unparse(f.args).startswith("env"))
            lines += [f"fusion.run({name}, world_size=4)" for name in workloads]
        body = "def test_example(fusion):\n" + textwrap.indent("\n".join(lines), "    ")
    return "\n".join([*_fixture_imports(tree), "from context import *", *definitions, body])


def _fixture_imports(tree):
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for file in sorted(ROOT.glob("fixtures/**/*.py")):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        defined = (
            x.name for x in ast.parse(file.read_text()).body if isinstance(x, ast.FunctionDef)
        )
        for name in used.intersection(defined):
            yield f"from {module} import {name}"
