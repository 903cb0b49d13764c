"""The candidates for one launch of sibling matmuls, with what precedes and follows them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import permutations

import sympy

from ....costs.device import Device
from ...compat.protocols import Snode
from .. import ir
from ..dtypes import Unsupported
from ..kernels import Kernels, stored_by
from ..program import SPLIT, WORKSPACE, BlockProgram, Space, dtype_of, estimate
from ..tiling import Tiling
from ..trace import Nest, nests_of
from .calls import nest_of
from .tiling import Blocks, Form, MatmulTiling

# These are the best of sweeps on an H100. An inner size counts 16-bit weights.
ONE_TOKEN = Blocks(1, 8, 1024, 8, 1), Blocks(1, 4, 2048, 8, 1), Blocks(1, 4, 512, 4, 1)
TENSOR_CORES = Blocks(16, 64, 128, 4, 5), Blocks(16, 32, 128, 4, 5), Blocks(64, 16, 256, 4, 5)
SPLITS = 4, 8
_LEAST_STAGES = 3


def candidates(nodes: Sequence[Snode]) -> list[Kernels]:
    """The ways to run `nodes` as a matmul kernel.

    Raises Unsupported. `nodes` are unfused, and in an order in which they can run.
    """
    device, stored = Device.of(nodes[0].get_device()), stored_by(nodes)
    calls = [nest_of(node) for node in nodes if node.is_extern()]
    nests = [*calls, *nests_of([node for node in nodes if not node.is_extern()])]
    nests.sort(key=lambda nest: nodes.index(nest.nodes[-1]))
    before, groups = _sides(nests, calls)
    forms: list[Form] = []
    for group in groups:
        members = [nest for nest in nests if nest in before or nest in group]
        own = stored - {nest.store.buffer for nest in before if forms}
        forms.append(Form(BlockProgram(members, own, Space(members))))
    for one, other in permutations((form.program for form in forms), 2):
        if any(one.may_overwrite(load.buffer) for load in other.loads):
            raise Unsupported("one matmul's programs overwrite what another's read")
    found = [Kernels(first, beside=[*others]) for first, *others in _tilings(forms, device)]
    if len(calls) == 1 and len(forms[0].passes) == 1:
        found += _split(before, groups[0], stored, device)
    return found


def _sides(nests: Sequence[Nest], calls: Sequence[Nest]) -> tuple[list[Nest], list[list[Nest]]]:
    """Split the nests into those before the matmuls, and groups of matmuls with their consumers."""
    before: list[Nest] = []
    groups: list[list[Nest]] = []
    for nest in nests:
        ancestors = nest.nodes[-1].ancestors
        met = [x for x in groups if any(y.nodes[-1].get_name() in ancestors for y in x)]
        if met and nest in calls:
            raise Unsupported("one matmul waits for another")
        if met or nest in calls:
            groups = [x for x in groups if x not in met]
            groups.append([*(member for group in met for member in group), nest])
        elif nest.mutated:
            raise Unsupported("an overwrite that every program would repeat")
        else:
            before.append(nest)
    return before, groups


def _tilings(
    forms: Sequence[Form], device: Device, splits: int = 1
) -> Iterator[list[MatmulTiling]]:
    """The tilings for each choice of blocks, with as many pipeline stages as fit."""
    for blocks in _blocks_for(forms[0]):
        for stages in range(blocks.stages, min(blocks.stages, _LEAST_STAGES) - 1, -1):
            chosen = replace(blocks, stages=stages, splits=splits)
            tilings = [MatmulTiling(form, device, chosen) for form in forms]
            if all(tiling.is_within_budget for tiling in tilings):
                yield tilings
                break


def _blocks_for(form: Form) -> Iterator[Blocks]:
    program, dot, weight = form.program, form.program.dots[0], form.weights[0]
    tokens = max(16, 1 << (program.elements(form.tokens) - 1).bit_length())
    strides = program.axes.strides(weight.index)
    # Only Hopper's widest instruction is fast with fp8, or with a weight that is transposed.
    is_plain = dot.of[1].itemsize == 2 and any(strides.get(axis) == 1 for axis in form.inner)
    if not form.tokens and is_plain:
        yield from (x for x in ONE_TOKEN if x.inner < 2 * program.elements(form.inner))
    for blocks in TENSOR_CORES:
        if blocks.tokens <= tokens and (is_plain or max(tokens, blocks.columns) >= 64):
            yield replace(blocks, tokens=tokens, inner=blocks.inner * 2 // dot.of[1].itemsize)


def _split(
    before: Sequence[Nest], group: Sequence[Nest], stored: Collection[str], device: Device
) -> Iterator[Kernels]:
    """The split-K candidates, in which a second kernel adds the partial sums in a fixed order."""
    call, *after = group
    (dot,) = (value for value in call.values if isinstance(value, ir.Dot))
    place, width = sympy.S.Zero, sympy.S.One
    for loop in reversed(call.kept):
        place, width = place + width * loop, width * call.sizes[loop]
    values = ir.Values(call.sizes)
    whole = values.add(replace(call.store, stored_as=dot.dtype, value=dot))
    product = Nest(call.nodes, call.sizes, [*ir.needed_for([dot], call.values), whole])
    earlier = [*before, product]
    needed = {load.buffer for nest in after for load in nest.loads}
    if any(nest.store.buffer in needed for nest in before):
        return
    try:
        form = Form(BlockProgram(earlier, stored, Space(earlier), {product: SPLIT * width + place}))
        for splits in SPLITS:
            later = [_finish(call, dot, place, width, splits), *after]
            finish = Tiling(BlockProgram(later, stored, Space(later)), device)
            for (main,) in _tilings([form], device, splits):
                if main.blocks.tokens > 1 and estimate(main.loop.blocks) >= 2 * splits:
                    yield Kernels(main, finish, width)
    except Unsupported:
        return


def _finish(call: Nest, dot: ir.Dot, place: sympy.Expr, width: sympy.Expr, splits: int) -> Nest:
    """The call's nest, with the sum of the partial results in place of its product."""
    (inner,) = dot.along
    sizes = {**call.sizes, inner: sympy.Integer(splits)}
    values = ir.Values(sizes)
    partial = values.add(ir.Load(inner * width + place, (), WORKSPACE, dtype_of(WORKSPACE)))
    made: dict[ir.Value, ir.Value] = {dot: values.add(ir.Reduce("sum", partial, (inner,)))}
    for value in ir.needed_for([call.store], call.values, made.__contains__):
        made[value] = values.add(value.with_inputs(made))
    return Nest(call.nodes, sizes, values.all())
