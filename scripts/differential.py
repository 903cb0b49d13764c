"""One seed of one family of programs, under the fixed scheduler and, if that fails, under stock."""

import importlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fusecheck import FusecheckError, Plan, RankError, Runner, UsageError
from fusecheck.runner import Mismatch
from fusecheck.targets import DESCRIBED
from scripts.firing import FIRING, NEEDED, Run

OK, STOCK_TOO, FAILED, SKIPPED = "ok", "stock fails too", "FAILED", "skipped"
PROGRAM_SECONDS = 300.0
# One config for each kernel: tuning takes most of the time, and schedules nothing differently.
CONFIG = {"triton.autotune_pointwise": False}
FAMILIES = {
    "programs": ("general_programs", "random_program"),
    "blocks": ("random_blocks", "random_blocks"),
    "attention": ("random_attention", "random_attention"),
    "matmuls": ("random_matmuls", "random_matmuls"),
    "ops": ("op_programs", "op_program"),
    "models": ("architectures", "architecture"),
    "drawn": ("indexing_programs", "drawn_program"),
    "alone": ("ops_alone", "op_alone"),
    "edges": ("edge_programs", "edge_program"),
    "irregular": ("irregular_programs", "irregular_program"),
}
_NEVER_EXCUSED = re.compile("much further from eager than under stock|compiled without (it|them)")
_NOT_A_PROGRAM = re.compile("is skipped|nothing was compiled")
_DRAWS_PER_SEED = 25


@dataclass
class Verdict:
    family: str
    seed: int
    kind: str = OK
    details: str = ""
    fixes: Counter[str] = field(default_factory=Counter)
    """How many graphs each fix changed. A program that stays stock's proves little."""
    source: str = ""

    @property
    def subject(self) -> str:
        """The op or the model."""
        return self.source.partition("\n")[0][2:] if self.source.startswith("# ") else ""


def has_block_kernel(plan: Plan) -> bool:
    return any("_blk_" in kernel.name for kernel in plan.kernels)


def _module(family: str) -> Any:
    return importlib.import_module(f"fixtures.generators.{FAMILIES[family][0]}")


def source(family: str, seed: int, large: bool) -> str:
    if family == "drawn":
        raise UsageError("a seed of this family draws many programs: --save writes those that fail")
    return str(_module(family).source(seed, large))


def check(runner: Runner, seed: int, large: bool, family: str) -> Iterator[Verdict]:
    if family == "drawn":
        yield from _drawn(runner, seed, large)
    elif family == "fixes":
        yield _witnessed(runner, seed)
    else:
        verdict = Verdict(family, seed, source=source(family, seed, large))
        yield _judge(runner, _run_of(family, seed=seed, large=large), verdict)


def _run_of(family: str, **params: Any) -> Run:
    return Run("generators/{}.py:{}".format(*FAMILIES[family]), params, {"config": CONFIG})


def _witnessed(runner: Runner, number: int) -> Verdict:
    """One GPU cannot stand for several, so code for several ranks is only generated."""
    run = FIRING[NEEDED[number]]
    verdict = Verdict("fixes", number, source=f"# {NEEDED[number]}\n")
    if "world_size" not in run.options:
        return _judge(runner, run, verdict)
    with Runner("h100") as described:
        run.on(described, scheduler="fixed")
        verdict.fixes = described.graphs_changed
    return verdict


def _drawn(runner: Runner, seed: int, large: bool) -> list[Verdict]:
    """Of the failing programs, only the last is told: Hypothesis has shrunk it."""
    import hypothesis

    verdicts: dict[str, Verdict] = {}
    failures = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_DRAWS_PER_SEED,
        deadline=None,
        database=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(_module("drawn").programs(large))
    def matches_eager(text: str) -> None:
        if text not in verdicts:
            verdict = Verdict("drawn", seed, source=text)
            verdicts[text] = _judge(runner, _run_of("drawn", text=text), verdict)
        if verdicts[text].kind == FAILED:
            failures.append(verdicts[text])
            raise AssertionError

    with suppress(AssertionError):
        matches_eager()
    return [x for x in verdicts.values() if x.kind != FAILED] + failures[-1:]


def _judge(runner: Runner, run: Run, verdict: Verdict) -> Verdict:
    fixed = _attempt(runner, run, "fixed")
    verdict.fixes = runner.graphs_changed
    if fixed is None:
        return verdict
    if _NOT_A_PROGRAM.search(str(fixed)):
        verdict.kind, verdict.details = SKIPPED, str(fixed)
        return verdict
    stock = _attempt(runner, run, "stock")
    # Stock's crash is no excuse for a wrong result, nor the reverse.
    is_shared = stock is not None and isinstance(stock, Mismatch) == isinstance(fixed, Mismatch)
    verdict.kind = STOCK_TOO if is_shared and not _NEVER_EXCUSED.search(str(fixed)) else FAILED
    verdict.details = f"fixed: {fixed}\nstock: {stock or 'matches eager'}"
    return verdict


def _attempt(runner: Runner, run: Run, scheduler: str) -> FusecheckError | None:
    interpret = runner.target in DESCRIBED
    try:
        plan = run.on(runner, scheduler=scheduler, interpret=interpret, timeout=PROGRAM_SECONDS)
    except RankError as error:
        return error
    except UsageError as error:
        if not _NOT_A_PROGRAM.search(str(error)):
            raise
        return error
    return None if plan.matches_eager else UsageError(f"it is skipped: {'; '.join(plan.notes)}")
