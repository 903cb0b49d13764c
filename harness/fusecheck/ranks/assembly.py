"""From the ranks' answers to one Plan, for workloads and programs alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common import secrets, settings
from ..common.releases import warn_if_unsupported
from ..common.text import count, name_ranks, short_source
from ..costs.machine import Machine
from ..plan import Plan
from ..targets.outcome import Done
from ..workload.reference import is_plain
from .sides import keep_sides_of_the_step

NOT_COMPARED, INVENTED = "not compared with eager", "read an invented value"


@dataclass(frozen=True)
class Subject:
    """What was asked for."""

    name: str
    scheduler: str
    params: Mapping[str, str]
    config: Mapping[str, Any]
    secrets: frozenset[str] = field(repr=False)

    @classmethod
    def of_workload(
        cls, name: str, scheduler: str, params: Mapping[str, Any], config: Mapping[str, Any]
    ) -> "Subject":
        texts = _as_text(params)
        found = secrets.find([f"{key}={value}" for key, value in texts.items()])
        return cls(name, scheduler, texts, config, found)


def assemble(
    subject: Subject,
    answers: Sequence[Done],
    *,
    target: str,
    world_size: int,
    machine: Machine | None,
    ranks_and_gpus: tuple[int, int] = (0, 0),
    notes: Sequence[str] = (),
) -> Plan:
    """`ranks_and_gpus` counts those of one machine, where real GPUs were used."""
    first = answers[0]
    warn_if_unsupported(first.torch)
    for answer in answers:
        keep_sides_of_the_step(answer.plan)
    is_wrong = any(answer.mismatches for answer in answers)
    not_compared = next(filter(None, (answer.not_compared for answer in answers)), None)
    plan = Plan(
        workload=subject.name,
        torch=first.torch,
        target=target,
        device=first.device,
        scheduler=subject.scheduler,
        world_size=world_size,
        ranks=[answer.plan for answer in answers],
        params=dict(subject.params),
        config=_as_text(subject.config),
        matches_eager=None if not_compared and not is_wrong else not is_wrong,
        machine=None if first.device == "cpu" else machine,
        prices=dict(settings.load(Path.cwd()).prices),
    )
    ranks, gpus = ranks_and_gpus
    idle = [rank.rank for rank in plan.ranks if not rank.graphs]
    plan.notes = [
        *[f"{NOT_COMPARED}: {not_compared}"] * bool(not_compared),
        *dict.fromkeys(note for answer in answers for note in answer.notes),
        *[f"nothing was compiled on {name_ranks(idle)}"] * (0 < len(idle) < len(answers)),
        *[f"{ranks} ranks share {count(gpus, 'GPU')}"] * (0 < gpus < ranks),
        *(f"{INVENTED}: {short_source(line)}" for line in plan.invented),
        *notes,
    ]
    _hide_secrets(plan, subject.secrets)
    return plan


def _hide_secrets(plan: Plan, found: frozenset[str]) -> None:
    """A guard that failed, or a file's name, can quote the command line too."""
    plan.params = {name: secrets.hide(value, found) for name, value in plan.params.items()}
    quoting = (texts for x in plan.ranks for texts in (x.recompiles, x.graph_breaks, x.invented))
    for texts in (plan.notes, *quoting):
        texts[:] = [secrets.hide(text, found) for text in texts]
    for incident in (x for rank in plan.ranks for x in (*rank.breaks, *rank.failed_guards)):
        incident.reason = secrets.hide(incident.reason, found)
    for options in (rank.settings.options for rank in plan.ranks if rank.settings):
        options |= {name: secrets.hide(value, found) for name, value in options.items()}


def _as_text(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: repr(value)
        if is_plain(value) or " at 0x" not in repr(value)
        else type(value).__name__
        for name, value in values.items()
    }
