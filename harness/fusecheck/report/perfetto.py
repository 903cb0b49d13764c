"""A step's timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Hashable, Iterator
from typing import Any

from ..common.errors import UsageError
from ..common.text import short_source
from ..plan import Plan, RankPlan
from ..plan.price.timeline import Span, Timeline

_HOST = 0


def trace_of(plan: Plan) -> str:
    if not (timelines := plan.timelines()):
        raise UsageError("this plan has no timeline: that needs a step that was captured for a GPU")
    ranks = {rank.rank: rank for rank in plan.ranks}
    events = [x for timeline in timelines for x in _events(timeline, ranks[timeline.rank])]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _events(timeline: Timeline, rank: RankPlan) -> Iterator[dict[str, Any]]:
    """Times count from the step's first launch on the GPU, less the host's time to issue it."""
    process = {"pid": timeline.rank}
    threads: dict[Hashable, int] = {"the host": _HOST}
    first = timeline.spans[0].issued if timeline.spans else 0
    lead = min((span.start for span in timeline.spans), default=0) - first
    issued = 0.0
    for span in timeline.spans:
        name, details = ", ".join(span.launch.ops), _details(span, rank)
        slices = [(_HOST, "host", issued, max(issued, span.issued))]
        if span.end > span.start:
            thread = threads.setdefault(span.stream, len(threads))
            # Where the host is whole steps ahead, that would only put a gap between the rows.
            shift = lead * (lead > timeline.microseconds / 2)
            slices.append((thread, span.price.part, span.start - shift, span.end - shift))
        for thread, part, start, end in slices:
            times = {"ts": round(start, 3), "dur": round(round(end, 3) - round(start, 3), 3)}
            yield {
                "ph": "X",
                "name": name,
                "cat": part,
                "tid": thread,
                **process,
                **times,
                "args": details,
            }
        issued = max(issued, span.issued)
    yield {"ph": "M", "name": "process_name", **process, "args": {"name": f"rank {timeline.rank}"}}
    for stream, thread in threads.items():
        label = f"stream {stream}" if isinstance(stream, int) else str(stream)
        yield {"ph": "M", "name": "thread_name", "tid": thread, **process, "args": {"name": label}}


def _details(span: Span, rank: RankPlan) -> dict[str, Any]:
    launch, source = span.launch, span.launch.source
    if span.graph is not None:
        dataflow = rank.graphs[span.graph].dataflow
        source = next(filter(None, (dataflow[op].source for op in launch.computes)), None)
    details = {
        "kind": launch.kind,
        "name": launch.name,
        "size": launch.size,
        "bytes": launch.bytes,
        "line": source and short_source(source),
        "rough guess": span.price.guess,
    }
    return {name: value for name, value in details.items() if value}
