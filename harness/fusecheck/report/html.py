"""One self-contained page for a Plan, a diff or a pytest run. It has no script."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from ..outline import count, name_ranks, rank_groups
from ..plan import Graph, Launch, Plan
from . import words
from .diff import Diff, diff
from .folding import Entry, fixable_misses, runs
from .picture import picture

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = "A box is a launch. A red arc is a fixable miss, a grey one an unavoidable one."


@dataclass
class TestResult:
    name: str
    outcome: str
    message: str
    plans: list[Plan]


def plan_page(plan: Plan) -> str:
    return _page(words.case_name(plan), _Writer().plan(plan))


def diff_page(changes: Diff) -> str:
    return _page(f"{changes.before.workload}: before and after", _Writer().diff(changes))


def tests_page(results: Sequence[TestResult]) -> str:
    writer, parts = _Writer(), []
    # A case that also ran under the other scheduler is shown beside it.
    stock = {_case(p): p for result in results for p in result.plans if p.scheduler == "stock"}
    for result in sorted(results, key=lambda result: (result.outcome != "failed", result.name)):
        body = [f"<pre>{escape(result.message)}</pre>"] if result.message else []
        for plan in result.plans:
            before = stock.get(_case(plan), plan) if plan.scheduler == "fixed" else plan
            body.append(writer.plan(plan) if before is plan else writer.diff(diff(before, plan)))
        summary = f"<summary><b>{escape(result.outcome)}</b> {escape(result.name)}</summary>"
        classes = f'class="card {escape(result.outcome)}"' + " open" * (result.outcome == "failed")
        parts.append(f"<details {classes}>{summary}{''.join(body)}</details>")
    failed = sum(result.outcome == "failed" for result in results)
    return _page(f"{count(len(results), 'test')}, {failed} failed", "".join(parts))


def _case(plan: Plan) -> tuple[str, int]:
    return words.case_name(plan), plan.world_size


def _page(heading: str, body: str) -> str:
    style = Path(__file__).with_name("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>fusecheck: {escape(heading)}</title><style>{style}</style></head>"
        f'<body><h1>{escape(heading)}</h1><p class="faint">{_LEGEND}</p>{body}</body></html>\n'
    )


class _Writer:
    def __init__(self) -> None:
        self._graph_numbers = itertools.count()

    def diff(self, changes: Diff) -> str:
        cards = [_card(c.verdict, changes.heading(c), c.details) for c in changes.changes]
        changed = {id(x) for change in changes.changes for x in (*change.before, *change.after)}
        sides = (
            f'<section class="{side}">{self.plan(plan, changed, f"{side.title()}: ")}</section>'
            for side, plan in (("before", changes.before), ("after", changes.after))
        )
        heading = f"<h2>{escape(changes.totals())}</h2>"
        return f'{heading}{"".join(cards)}<div class="pair">{"".join(sides)}</div>'

    def plan(self, plan: Plan, changed: Collection[int] = (), lead: str = "") -> str:
        parts = [f"<h2>{escape(lead + words.title(plan))}</h2>"]
        for ranks in rank_groups(plan.ranks).values():
            graphs = next(rank.graphs for rank in plan.ranks if rank.rank == ranks[0])
            for graph in graphs:
                heading = f"{name_ranks(ranks)}, {words.graph_heading(graph)}"
                parts += [f"<h3>{escape(heading)}</h3>", self._graph(graph, changed, bool(lead))]
        parts += (f'<p class="faint">{escape(remark)}</p>' for remark in words.remarks(plan))
        return "".join(parts)

    def _graph(self, graph: Graph, changed: Collection[int], narrow: bool) -> str:
        folded = runs([(str(launch), id(launch) in changed) for launch in graph.launches])
        anchor = f"graph{next(self._graph_numbers)}-launch"
        misses = [*map(_miss, fixable_misses([graph]))]
        misses.append(f'<p class="faint">{escape(words.unavoidable([graph]) or "")}</p>')
        shown = (at for run in folded for at in range(run.start, run.start + run.length))
        launches = (_launch(graph, at, anchor, id(graph.launches[at]) in changed) for at in shown)
        drawing = picture(graph, folded, anchor, changed)
        top = f"<div>{drawing}</div><div>{''.join(misses)}</div>"
        return f'<div class="{"pair" * (not narrow)}">{top}</div>{"".join(launches)}'


def _card(kind: str, heading: str, details: Iterable[str]) -> str:
    lines = "".join(f"<code>{escape(detail)}</code>" for detail in details)
    return f'<div class="card {escape(kind)}"><b>{escape(heading)}</b>{lines}</div>'


def _miss(entry: Entry) -> str:
    miss = entry.miss

    def details() -> Iterator[str]:
        yield miss.reason
        for access in miss.accesses:
            yield f"launch {access.launch + 1} {words.access_text(access)}"
            if access.source:
                yield f"  {words.short_source(access.source)}"

    times = f", {entry.times} times" * (entry.times > 1)
    return _card(
        "miss",
        f"{words.megabytes(entry.bytes)}: {miss.category} on {miss.buffer}{times}",
        details(),
    )


def _launch(graph: Graph, at: int, anchor: str, is_open: bool) -> str:
    launch = graph.launches[at]
    kind = f'<span class="kind">{at + 1} {escape(launch.kind)}</span>'
    summary = f"<summary>{kind} {escape(', '.join(launch.ops))}</summary>"
    # The link's target is inside, so that following it opens the details.
    code = (
        f'<div class="code" id="{anchor}{at}"><pre class="lines">{_sources(graph, launch)}</pre>'
        f"<pre>{_highlighted(launch.code, launch.kind == 'cpp')}</pre></div>"
    )
    attributes = f'class="launch {escape(launch.kind)}"' + " open" * is_open
    return f"<details {attributes}>{summary}{code}</details>"


def _sources(graph: Graph, launch: Launch) -> str:
    sources = dict.fromkeys(filter(None, (graph.dataflow[op].source for op in launch.computes)))
    places = (
        re.match(r"(.*?:\d+): (.*)|()(.*)", words.short_source(s), re.DOTALL) for s in sources
    )
    lines = (
        f'<span class="faint">{escape(m[1] or "")}</span>\n{escape(m[2] or m[4] or "")}'
        for m in places
        if m
    )
    return "\n".join(lines) or '<span class="faint">no source lines are known</span>'


@functools.lru_cache(maxsize=1024)
def _highlighted(code: str, is_cpp: bool) -> str:
    body = code[max(code.rfind("@triton.jit"), 0) :]  # Without the imports and the metadata.
    lexer = get_lexer_by_name("cpp" if is_cpp else "python")
    return str(highlight(body, lexer, HtmlFormatter(nowrap=True)))
