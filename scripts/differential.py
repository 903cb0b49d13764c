"""One seed of one family of programs, under the fixed scheduler and, if that fails, under stock."""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fusecheck import FusecheckError, Plan, RankError, Runner, UsageError
from fusecheck.runner import Mismatch
from fusecheck.targets import DESCRIBED

OK, STOCK_TOO, FAILED, SKIPPED = "ok", "stock fails too", "FAILED", "skipped"
PROGRAM_SECONDS = 300.0
# One config for each kernel: tuning takes most of the time, and schedules nothing differently.
CONFIG = {"triton.autotune_pointwise": False}
FAMILIES = {
    "programs": ("random_programs", "random_program"),
    "blocks": ("random_blocks", "random_blocks"),
    "ops": ("op_programs", "op_program"),
    "models": ("architectures", "architecture"),
    "drawn": ("drawn_programs", "drawn_program"),
}
_DRAWS_PER_SEED = 25


@dataclass
class Verdict:
    seed: int
    kind: str
    details: str = ""
    fired: bool = False
    """Whether the plan has a block kernel. A program that stays stock's proves little."""
    source: str = ""

    @property
    def subject(self) -> str:
        """The op or the model."""
        return self.source.partition("\n")[0][2:] if self.source.startswith("# ") else ""


def has_block_kernel(plan: Plan) -> bool:
    return any("_blk_" in kernel.name for kernel in plan.kernels)


def _module(family: str) -> Any:
    return importlib.import_module(f"fixtures.{FAMILIES[family][0]}")


def source(family: str, seed: int, large: bool) -> str:
    if family == "drawn":
        raise UsageError("a seed of this family draws many programs: --save writes those that fail")
    return str(_module(family).source(seed, large))


def check(runner: Runner, seed: int, large: bool, family: str) -> Iterator[Verdict]:
    if family == "drawn":
        yield from _drawn(runner, seed, large)
    else:
        params = {"seed": seed, "large": large}
        yield _judge(runner, family, params, Verdict(seed, OK, source=source(family, seed, large)))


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
            verdicts[text] = _judge(runner, "drawn", {"text": text}, Verdict(seed, OK, source=text))
        if verdicts[text].kind == FAILED:
            failures.append(verdicts[text])
            raise AssertionError

    with suppress(AssertionError):
        matches_eager()
    return [x for x in verdicts.values() if x.kind != FAILED] + failures[-1:]


def _judge(runner: Runner, family: str, params: dict[str, Any], verdict: Verdict) -> Verdict:
    try:
        plan, fixed = _attempt(runner, family, params, "fixed")
    except UsageError as error:
        if "is skipped" not in str(error):
            raise
        verdict.kind, verdict.details = SKIPPED, str(error)
        return verdict
    verdict.fired = plan is not None and has_block_kernel(plan)
    if fixed is not None:
        _, stock = _attempt(runner, family, params, "stock")
        # Stock's crash is no excuse for a wrong result, nor the reverse.
        shared = stock is not None and isinstance(stock, Mismatch) == isinstance(fixed, Mismatch)
        verdict.kind = STOCK_TOO if shared else FAILED
        verdict.details = f"fixed: {fixed}\nstock: {stock or 'matches eager'}"
    return verdict


def _attempt(
    runner: Runner, family: str, params: dict[str, Any], scheduler: str
) -> tuple[Plan | None, RankError | None]:
    try:
        plan = runner.run(
            "fixtures.{}:{}".format(*FAMILIES[family]),
            params=params,
            scheduler=scheduler,
            config=CONFIG,
            interpret=runner.target in DESCRIBED,
            timeout=PROGRAM_SECONDS,
        )
    except RankError as error:
        return getattr(error, "plan", None), error
    if not plan.matches_eager:
        raise FusecheckError(f"{params}: {'; '.join(plan.notes)}")
    return plan, None
