"""One self-contained page for a Plan, a diff or a pytest run. It has no script."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from ..common import text
from ..plan import Graph, Launch, Plan
from . import charts, phrases
from .diagram import lay_out
from .diff import Diff, Inconclusive, diff
from .misses import cost_of, fixable_misses
from .step import measured_kernels, opening
from .waste import waste_of


@dataclass
class TestResult:
    name: str
    outcome: str
    message: str
    plans: list[Plan]


def plan_page(plan: Plan) -> str:
    return _render(phrases.case_name(plan), plan=plan)


def diff_page(changes: Diff) -> str:
    return _render(f"{changes.before.workload}: before and after", diff=changes)


def failure_page(message: str) -> str:
    return _render("no verdict", failure=message.encode(errors="backslashreplace").decode())


def tests_page(results: Sequence[TestResult]) -> str:
    """Failures come first. A case that ran under both schedulers is shown as a diff."""
    plans = (plan for result in results for plan in result.plans)
    stock = {(phrases.case_name(p), p.world_size): p for p in plans if p.scheduler == "stock"}

    def view(plan: Plan) -> Plan | Diff:
        before = stock.get((phrases.case_name(plan), plan.world_size))
        try:
            return diff(before, plan) if before and plan.scheduler == "fixed" else plan
        except Inconclusive as error:
            return error.diff

    ordered = sorted(results, key=lambda result: (result.outcome != "failed", result.name))
    failed = sum(result.outcome == "failed" for result in results)
    heading = f"{text.count(len(results), 'test')}, {failed} failed"
    return _render(heading, tests=[(result, map(view, result.plans)) for result in ordered])


def _render(heading: str, **content: Any) -> str:
    loader = jinja2.PackageLoader(str(__package__))
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.globals.update(
        text=text,
        phrases=phrases,
        lay_out=lay_out,
        chart_of=charts.chart_of,
        WIDTH=charts.WIDTH,
        HEIGHT=charts.HEIGHT,
        class_of=lambda part: f"part-{part.partition(' ')[0]}",
        graphs_by_change=_graphs_by_change,
        waste_of=waste_of,
        fixable_misses=fixable_misses,
        cost_of=cost_of,
        step_lines=_step_lines,
        source_lines=_source_lines,
        highlighted=_highlighted,
        new_number=itertools.count().__next__,
        changed_launches=lambda d: {id(x) for c in d.changes for x in (*c.before, *c.after)},
    )
    return templates.get_template("page.html.jinja").render(heading=heading, **content)


def _graphs_by_change(plan: Plan, changed: set[int]) -> dict[str, list[tuple[list[int], Graph]]]:
    found: dict[str, list[tuple[list[int], Graph]]] = {"changed": [], "same": []}
    for ranks, graphs in phrases.distinct_ranks(plan):
        for graph in graphs:
            is_same = changed.isdisjoint(map(id, graph.launches))
            found["same" if is_same else "changed"].append((ranks, graph))
    return found


def _step_lines(plan: Plan) -> list[str]:
    if not (timeline := plan.timeline):
        return []
    return [
        *opening(plan, timeline),
        *(measured_kernels(timeline, False) if plan.is_profiled else ()),
    ]


def _source_lines(graph: Graph, launch: Launch) -> Iterator[tuple[str, str]]:
    """Each distinct line's `file:number` and its text."""
    for source in dict.fromkeys(filter(None, (graph.dataflow[x].source for x in launch.computes))):
        found = re.match(r"(.*?:\d+): (.*)", text.short_source(source), re.DOTALL)
        yield (found[1], found[2]) if found else ("", source)


@functools.lru_cache(maxsize=1024)
def _highlighted(code: str, is_cpp: bool) -> Markup:
    body = code[max(code.rfind("@triton.jit"), 0) :]  # Without the imports and the metadata.
    lexer = get_lexer_by_name("cpp" if is_cpp else "python")
    return Markup(highlight(body, lexer, HtmlFormatter(nowrap=True)))
