"""A price for any launch."""

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ...common.errors import UsageError
from ...common.formulas import evaluate
from ...costs import model
from ...costs.machine import H100, Machine
from ..launch import NO_KERNEL, Launch
from . import attention, collectives, convolutions, eager_ops, kernels, matmuls
from .demand import Demand, fitted
from .sizes import Sized

MATMULS, CONVOLUTIONS, ATTENTION = "matmuls", "convolutions", "attention"
GENERATED, EAGER, CUSTOM = "generated kernels", "eager ops", "custom ops"
COPIES, COMMUNICATION = "copies to and from the host", "communication"
ROUGH_ERROR, _LINE_ERROR, _COLLECTIVE_ERROR = 0.6, 0.3, 0.1
_BYTES_OF_A_PROGRAM = 1 << 18
_TORCHS_OWN = re.compile(
    r"(torch\.ops\.)?(aten|prims|inductor|higher_order)\.|extern_kernels\.|\w*$"
)
NO_SIZES: Mapping[str, int] = {}


@dataclass(frozen=True)
class Price:
    microseconds: float
    part: str
    """The part of a step that it counts towards."""
    error: float = 0
    """The share by which such prices are typically off."""
    guess: str = ""
    """Why it is only a rough guess, if it is one."""
    communication: float = 0
    """For an op that fuses matmuls with a collective, the microseconds that only communicate."""
    is_users: bool = False
    """Whether it follows from the user's own formula."""


@dataclass
class Pricer:
    machine: Machine = H100
    node_size: int = 8
    formulas: Mapping[str, str] = field(default_factory=dict)
    """The user's own prices, by op."""
    _known: dict[Hashable, Price] = field(default_factory=dict)

    def price(
        self,
        launch: Launch,
        examples: Mapping[str, int] = NO_SIZES,
        sizes: Mapping[str, int] = NO_SIZES,
    ) -> Price:
        """`examples` are the sizes that its graph was compiled at, and `sizes` are this run's."""
        key = (
            *(launch.kind, launch.size, launch.bytes, launch.microseconds, launch.arithmetic),
            *(launch.passes, launch.computes_addresses, launch.peer, launch.wait is None),
            *(*launch.ops, *(launch.dtypes or ()), *launch.access, *launch.traits),
            *((x.size, x.layout) for x in launch.operands),
            *(*launch.arguments.items(), tuple(launch.group or ())),
            *(*examples.values(), *sizes.items(), launch.kind == "template" and launch.code),
        )
        if key not in self._known:
            self._known[key] = self._price(Sized.of(launch, examples, sizes))
        return self._known[key]

    def _price(self, call: Sized) -> Price:
        launch, machine = call.launch, self.machine
        if NO_KERNEL in launch.traits or (launch.kind == "sync" and not launch.bytes):
            return Price(0, EAGER)
        if (own := self._users_price(call)) is not None:
            part = COMMUNICATION if launch.kind == "collective" else CUSTOM
            return Price(own, part, _LINE_ERROR, is_users=True)
        if launch.kind == "collective":
            return self._collective(call)
        if launch.work and not (launch.kind == "template" and _has_outgrown(call)):
            part = MATMULS if launch.kind == "template" else GENERATED
            return Price(kernels.from_work(call, machine), part, model.fitted()["error"])
        if launch.is_kernel and launch.kind != "template":
            return Price(kernels.from_line(call, machine), GENERATED, _LINE_ERROR)
        part, demands, guess = demands_of(call, machine)
        error = ROUGH_ERROR if guess else fitted()["errors"].get(demands[0].family, _LINE_ERROR)
        return Price(sum(x.microseconds() for x in demands), part, error, guess)

    def _collective(self, call: Sized) -> Price:
        nodes = collectives.nodes_of(call, self.node_size)
        if call.launch.is_matmul and len(call.operands) > 1:
            computing, exposed = collectives.fused_with_matmul(call, self.machine, nodes)
            return Price(computing + exposed, MATMULS, 2 * _COLLECTIVE_ERROR, communication=exposed)
        guess = "collectives across nodes" * (len(nodes) > 1)
        time = collectives.microseconds(call, self.machine, nodes)
        return Price(time, COMMUNICATION, _LINE_ERROR if guess else _COLLECTIVE_ERROR, guess)

    def _users_price(self, call: Sized) -> float | None:
        if not (op := next((x for x in call.launch.ops if x in self.formulas), None)):
            return None
        values = {
            **dict(zip("abcd", call.operands, strict=False)),
            "bytes": call.bytes,
            "bandwidth": self.machine.device.bytes_per_microsecond,
            **{x: self.machine.flops_per_microsecond(x) for x in self.machine.teraflops},
        }
        try:
            if not 0 <= (time := evaluate(self.formulas[op], values)) < 1e12:
                raise ValueError(f"it gives {time}")
        except ValueError as error:
            shapes = " | ".join(x.size for x in call.launch.operands) or "no operands"
            raise UsageError(f"cannot use the price of {op} on {shapes}: {error}") from None
        return time


def _has_outgrown(call: Sized) -> bool:
    """Whether a kernel for few tokens is priced at more tokens, where its graph calls cuBLAS."""
    return call.scale > 1 and call.result[0] > (call.launch.work or {})["tokens"]


def demands_of(call: Sized, machine: Machine) -> tuple[str, list[Demand], str]:
    """A call's or template's part of the step, its kernels' demands, and why they are a guess."""
    launch, op = call.launch, (call.launch.ops or ["copy"])[0]
    if backend := attention.backend_of(launch):
        part, demands = ATTENTION, attention.demands_of(call, machine)
    elif launch.is_matmul:
        part, demands = MATMULS, matmuls.demands_of(call, machine)
    elif any("convolution" in name for name in launch.ops):
        part, demands = CONVOLUTIONS, convolutions.demands_of(call, machine)
    elif launch.kind == "template" or is_custom(launch):
        part, demands = CUSTOM, []
    else:
        part = COPIES if launch.kind == "copy" else ATTENTION if "attention" in op else EAGER
        demands = eager_ops.demands_of(call, machine)
    if backend == "flex" and demands:
        return part, demands, "flex attention, whose mask is data"
    if part == EAGER and not launch.operands:  # An op over elements is much like any other.
        return part, demands, ""
    if demands:
        kind = next(filter(None, (x.unmeasured for x in demands)), "")
        return part, demands, kind and f"{op}, which was not measured"
    by_bytes = eager_ops.plain_demand("", "vectors", _bytes_used(call, machine), 0, machine)
    return part, [by_bytes], f"{op}, priced by its bytes"


def _bytes_used(call: Sized, machine: Machine) -> float:
    """A Triton kernel of a few programs is taken to use only parts of the large tensors it gets."""
    programs = math.prod(call.numbers("grid", machine.device.sm_count))
    is_small = programs < machine.device.sm_count / 2
    return min(call.bytes, programs * _BYTES_OF_A_PROGRAM) if is_small else call.bytes


def is_custom(launch: Launch) -> bool:
    """Whether it is a library's op or the user's Triton kernel."""
    is_triton = launch.kind == "triton" or (
        launch.kind == "extern" and "@triton.jit" in launch.code
    )
    return is_triton or not _TORCHS_OWN.match(launch.name)
