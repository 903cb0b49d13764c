"""The demands of a convolution, or of its gradients."""

import math

from ...costs.machine import Machine
from . import eager_ops
from .demand import Demand, cached, named, shortfall
from .sizes import Sized

_WAYS = "input's gradient", "weight's gradient"


def demands_of(call: Sized, machine: Machine) -> list[Demand]:
    launch = call.launch
    is_backward = any("backward" in op for op in launch.ops)
    if len(shapes := call.operands) < 2 + is_backward:
        return []
    result, image, weight = shapes[:3] if is_backward else (call.result, *shapes[:2])
    if min(map(len, (result, image, weight))) < 3:
        return []
    wanted = (launch.arguments.get("output_mask", "False").split(",") * 3)[:3]
    has_bias = wanted[2] == "True" if is_backward else len(shapes) > 2
    ways = [way for way, x in zip(_WAYS, wanted, strict=False) if x == "True"]
    ways = ways if is_backward else ["forward"]
    if "transposed" in launch.arguments:
        # A transposed convolution is the gradient of an ordinary one.
        swapped = {"forward": _WAYS[0], _WAYS[0]: "forward"}
        result, image, ways = image, result, [swapped.get(way, way) for way in ways]
    demands = [_demand(call, way, result, image, weight, machine) for way in ways]
    outputs = math.prod(shapes[0] if is_backward else call.result)
    if has_bias:
        name = "convolution's bias" + " backward" * is_backward
        moved = outputs * min(call.widths) * (2 - is_backward)
        demands.append(eager_ops.plain_demand(name, _layout(call), moved, outputs, machine))
    return demands or [eager_ops.plain_demand("fill", "", 0, 1, machine)]


def _layout(call: Sized) -> str:
    is_last = any(x.layout == "channels_last" for x in call.launch.operands)
    return "channels last" if is_last else "channels first"


def _demand(
    call: Sized, way: str, result: list[int], image: list[int], weight: list[int], machine: Machine
) -> Demand:
    groups, window = call.numbers("groups")[0] or 1, math.prod(weight[2:])
    ins, outs, points = weight[1], max(1, weight[0] // groups), math.prod(result) // result[1]
    precision = call.precision
    if precision == "fp32" and "allow_tf32" not in call.launch.arguments:
        precision = "tf32"
    form = "dense" if window > 1 else "pointwise"
    form = "grouped" if groups > 1 else "few channels" if ins <= 4 else form
    form = "depthwise" if groups > 1 and ins == 1 else form
    flops = 2 * points * groups * ins * outs * window
    compute = flops / machine.flops_per_microsecond("fp32" if form == "depthwise" else precision)
    moved = min(call.widths) * sum(map(math.prod, (result, image, weight)))
    layout = _layout(call)
    kinds = [f"convolution {x}" for x in (form, f"{form}, {way}", f"{form}, {layout}")]
    kinds.append(f"convolution {form}, {layout}, {way}")
    rows = ins * window if way == _WAYS[1] else points
    columns = ins if way == _WAYS[0] else outs
    forms = {
        precision: 1,
        layout: 1,
        "strides": math.log(max(1, *call.numbers("stride"))),
        "window": math.log(window / 9) * (window > 1),
        "few inputs": shortfall(ins, 64) * (ins > 4),
        "few outputs": shortfall(outs, 64) * (outs > 1),
        "uneven channels": bool(image[1] % 32 or result[1] % 32),
        "small images": shortfall(math.prod(result[2:]), 200),
        "odd images": math.prod(result[2:]) % 8 > 0,
        "few tiles": shortfall(groups * rows * columns / 128**2, machine.device.sm_count),
        "lines": len(image) == 3,
        "volumes": len(image) == 5,
        "cached": cached(moved, machine),
    }
    features = named("convolution", f"convolution {way}", *kinds)
    for kind in ("convolution", *kinds):
        features |= {f"{kind}: {name}": float(power) for name, power in forms.items() if power}
    depth = points if way == _WAYS[1] else window * (outs if way == _WAYS[0] else ins)
    serial = min(depth, 4096 + depth / 64) / machine.device.cycles_per_microsecond
    return Demand(features, moved / machine.device.bytes_per_microsecond, compute, serial)
