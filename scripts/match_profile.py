"""Setting the kernels of a profiler's trace beside the launches of a Plan."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusecheck import Launch, RankPlan
from fusecheck.common.sequences import align

_ON_GPU, _CALLS = ("kernel", "gpu_memcpy", "gpu_memset"), ("cuda_runtime", "cuda_driver")
_TRANSFERS = {"Memcpy HtoD": "togpu", "Memcpy DtoH": "tohost"}
Traced = dict[str, Any]


@dataclass
class Match:
    kernels: int
    launches: int
    only_in_profile: Counter[str]
    only_in_plan: Counter[str]


def match(rank: RankPlan, trace: Path) -> Match:
    """In order. A kernel belongs to the outermost op around its call that the Plan has."""
    ours = [_name(x) for x in rank.launched() if not x.ops[0].endswith("synchronize")]
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kernels = list(_kernels_with_ops(events))
    owners = {}
    for kernel, ops in kernels:
        name, owner = _owner(kernel, ops, set(ours))
        owners[id(owner)] = name
    theirs = list(owners.values())
    gone, come = Counter[str](), Counter[str]()
    for same, planned, profiled in align(ours, theirs):
        gone.update(() if same else ours[planned])
        come.update(() if same else theirs[profiled])
    return Match(len(kernels), len(ours), come, gone)


def _name(launch: Launch) -> str:
    called = re.search(r"graphsafe_run_with_rng_state\(torch.ops.aten.(\w+)", launch.code)
    return _plain(launch.name if launch.is_kernel else called[1] if called else launch.ops[0])


def _plain(name: str) -> str:
    return name.rpartition("::")[2].replace("_", "")


def _kernels_with_ops(events: Sequence[Traced]) -> Iterator[tuple[Traced, list[Traced]]]:
    """In the order of their launches, each with the ops around that, the outermost first."""
    kernels = {x["args"]["correlation"]: x for x in events if x.get("cat") in _ON_GPU}
    on_host = (x for x in events if x.get("cat") in ("cpu_op", *_CALLS))
    stacks: dict[int, list[Traced]] = {}
    for event in sorted(on_host, key=lambda x: (x["ts"], -x["dur"])):
        stack = stacks.setdefault(event["tid"], [])
        stack[:] = [x for x in stack if x["ts"] + x["dur"] > event["ts"]]
        if event["cat"] == "cpu_op":
            # Autocast and DTensor call an op again, after they have prepared its arguments.
            if stack and event["name"] in (stack[-1]["name"], "PythonSubclass"):
                stack[-1]["is_wrapper"] = True
            stack.append(event)
        elif kernel := kernels.get(event["args"].get("correlation")):
            yield kernel, list(stack)


def _owner(kernel: Traced, ops: Sequence[Traced], known: Container[str]) -> tuple[str, Traced]:
    if kernel["name"].startswith("triton_"):
        return _plain(kernel["name"]), kernel
    for op in (x for x in ops if not x.get("is_wrapper")):
        name = _plain(op["name"])
        if name in ("tocopy", "copy") and kernel["name"][:11] in _TRANSFERS:
            return _TRANSFERS[kernel["name"][:11]], op
        if name in known:
            return name, op
    return " > ".join([*(op["name"] for op in ops), kernel["name"][:40]]), kernel
