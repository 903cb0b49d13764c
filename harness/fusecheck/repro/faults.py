"""A script that shows a workload's compile crash, or its difference from eager."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ..common.errors import FusecheckError, RankError
from ..plan import Plan
from ..plan.listing import OPAQUE, Listing
from ..runner import Mismatch
from .cut import Cut
from .script import Script, script_of
from .shrink import Budget, shrink
from .trials import Outcome, Trials
from .written import Written

_BUDGET = Budget(trials=80, seconds=240, patience=20)
_GRAPHS_TRIED, _WORDS_COMPARED = 6, 8
_LARGEST_TOLERANCE, _UNKNOWN_TOLERANCE = 0.02, 1e-4
_RELATIVE_ERROR = re.compile(r"relative error ([\d.]+(?:e[-+]\d+)?)")
_BACKWARD = [
    "tracked = [x for x in outputs if x.requires_grad]",
    "torch.autograd.backward(tracked, [torch.randn_like(x) for x in tracked])",
]


def reproduce_fault(fault: FusecheckError, log: Path, trials: Trials) -> Written:
    """`log` lists the graphs of the run that ended in `fault`."""
    what = "the difference from eager" if isinstance(fault, Mismatch) else "the failure"
    if not (listings := _listings(log)):
        raise FusecheckError("no script was written: it failed before any graph was compiled")
    if str(fault).startswith("timed out"):
        raise FusecheckError("no script was written: a run that timed out cannot be shrunk")

    def shows(cut: Cut) -> bool:
        return _is_alike(trials.outcome(script_of(cut)), fault)

    starts = (cut for listing in listings for cut in _starts(listing, isinstance(fault, Mismatch)))
    if (first := next(filter(shows, starts), None)) is None:
        raise FusecheckError(
            f"no script was written: no graph shows {what} when it is compiled alone, "
            "with made-up inputs and with stand-ins for custom ops"
        )
    script = script_of(shrink(first, shows, _BUDGET)[-1])
    return _written(script, trials)


def _listings(log: Path) -> list[Listing]:
    """Dynamo's graphs go through all of the compiler, so they come first, the latest foremost."""
    lines = log.read_text().splitlines() if log.exists() else []
    latest_first = [line.partition(" ") for line in dict.fromkeys(reversed(lines))]
    return [
        Listing.unpack(packed)
        for wanted in ("traced", "lowered")
        for packed in [packed for stage, _, packed in latest_first if stage == wanted][
            :_GRAPHS_TRIED
        ]
    ]


def _starts(listing: Listing, needs_values: bool) -> Iterator[Cut]:
    """A script is simpler without stand-ins, and without collectives it can run anywhere."""
    everything, returned = range(len(listing.nodes)), listing.nodes[-1].operands
    foreign = {at for at in everything if listing.nodes[at].op.startswith((OPAQUE, "_c10d"))}
    foreign |= {
        at
        for at, node in enumerate(listing.nodes)
        if any(x in foreign and not listing.nodes[x].tensor for x in node.operands)
    }
    for nodes in ([x for x in everything if x not in foreign], everything):
        feeding = [x for at in foreign if at not in nodes for x in listing.nodes[at].operands]
        if (cut := Cut.of(listing, nodes, [*returned, *feeding])).kept:
            fillings = ("distinct", "bits") if needs_values else ("zeros",)
            yield from (replace(cut, integers=filling) for filling in fillings)
            # The compiler may have learnt of them only after the op on which it fails.
            yield replace(cut, integers=fillings[-1], checks=())


def _is_alike(outcome: Outcome, fault: FusecheckError) -> bool:
    if isinstance(outcome, Plan) or isinstance(outcome, Mismatch) != isinstance(fault, Mismatch):
        return False
    if not isinstance(fault, Mismatch):
        return _signature(outcome) == _signature(fault)
    # A gross error must not turn into one that rounding in a few ill-conditioned ops explains.
    ours, theirs = _error_of(outcome), _error_of(fault)
    is_as_large = ours is None or theirs is None or ours >= min(theirs / 10, _LARGEST_TOLERANCE)
    return is_as_large and not _kinds(outcome).isdisjoint(_kinds(fault))


def _signature(error: FusecheckError) -> Hashable:
    """The exception's first words and where it was raised, without the names that will differ."""
    words = re.findall(r"\b[A-Za-z_]+\b", re.sub(r"\(.*|\[.*|\{.*", "", _message(error)))
    details = error.details if isinstance(error, RankError) else ""
    frames = re.findall(
        r'^ *File ".*", line \d+, in (\w+)', details.partition("output of")[0], re.M
    )
    return *words[:_WORDS_COMPARED], *frames[-1:]


def _message(error: FusecheckError) -> str:
    first, second, *_ = [*str(error).splitlines(), "", ""]
    return f"{first} {second}" if first.endswith("raised:") else first


def _problems(mismatch: FusecheckError) -> list[str]:
    assert isinstance(mismatch, Mismatch)
    return [line.strip() for line in mismatch.details.splitlines()]


def _kinds(mismatch: FusecheckError) -> set[str]:
    def kind(problem: str) -> str:
        found = re.search("shares memory|caches on|tensor of shape|a race|NaN", problem)
        return found[0] if found else "values"

    return {kind(problem) for problem in _problems(mismatch)}


def _error_of(mismatch: FusecheckError) -> float | None:
    return max(map(float, _RELATIVE_ERROR.findall(str(mismatch))), default=None)


def _written(script: Script, trials: Trials) -> Written:
    seen, scheduler = trials.outcome(script), trials.scheduler
    assert isinstance(seen, FusecheckError)
    gpu = trials.runner.described_gpu
    device = gpu.model if gpu else trials.runner.target
    where = f"Seen by fusecheck with torch {metadata.version('torch')} for the {device}"
    if isinstance(seen, Mismatch):
        shows = f"a result that differs from eager: {_problems(seen)[0]}"
        where += ", in Triton's interpreter" * bool(gpu)
        helpers, main = _comparison(script, seen)
    else:
        shows = f"a failure to compile: {_message(seen)[:300]}"
        helpers, main = [], ["outputs = compiled(*inputs())", *_BACKWARD * script.has_gradients]
    shows = re.sub(r"(?<![\w/)\]])(/[\w.+-]+){2,}", "...", shows)  # It may name a temporary file.
    where += f", under {scheduler}"
    if scheduler == "stock" and isinstance(trials.outcome(script, "fixed"), Plan):
        where += " but not under fixed"
    remarks = [f"This shows {shows}", f"{where}."]
    remarks += ["It takes the fixed scheduler: fusecheck run --scheduler fixed FILE"] * (
        scheduler == "fixed"
    )
    return Written(script.text(remarks, main, helpers, isinstance(seen, Mismatch)), shows)


def _comparison(script: Script, seen: Mismatch) -> tuple[list[str], list[str]]:
    """If all elements were within the tolerance, the relative error could be only twice that."""
    error = _error_of(seen)
    tolerance = _UNKNOWN_TOLERANCE if error is None else min(error / 4, _LARGEST_TOLERANCE)
    results = "*outputs, *args" + ", *(x.grad for x in args if x.grad is not None)" * (
        script.has_gradients
    )
    lines = ["torch.manual_seed(0)", "args = inputs()", "outputs = function(*args)"]
    lines += [*_BACKWARD * script.has_gradients, f"results = [{results}]"]
    if "shares memory" in _kinds(seen):
        shared = "[x.untyped_storage() is y.untyped_storage() for x in outputs for y in args]"
        lines.append(f"results.append(torch.tensor({shared}))")
    lines.append("return [x.detach().double() for x in results]")
    main = [
        "for actual, expected in zip(results_of(compiled), results_of(fn)):",
        f"    limit = {tolerance:.2g} * expected.nan_to_num(0, 0, 0).abs().mean().item()",
        f"    torch.testing.assert_close(actual, expected, rtol={tolerance:.2g}, atol=limit, "
        "equal_nan=True)",
        'print("the results match on", device)',
    ]
    return ["def results_of(function):", *(f"    {line}" for line in lines), ""], main
