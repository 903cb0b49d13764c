"""Workloads in which `after` makes an edit that costs time, and leaves the ops as they were."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import flex_attention

from fusecheck import Case


def empty(env, *size, dtype=torch.bfloat16):
    return torch.empty(*size, device=env.device, dtype=dtype)


def norm(x):
    rows = x.float()
    return (rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def block(x, w):
    return norm(x) @ w


def inputs(env):
    return empty(env, 2048, 1024), empty(env, 1024, 1024)


def heads(env):
    return [empty(env, 1, 16, 8192, 128) for _ in "qkv"]


def graph_runs_more_often(env, after):
    def fn(x, w):
        for _ in range(12 if after else 2):
            torch._dynamo.graph_break()
            x = block(x, w)
        return x

    return fn, inputs(env)


def much_more_arithmetic(env, after):
    def fn(x):
        for _ in range(24 if after else 1):
            x = torch.erf(x).pow(1.7)
        return x

    return fn, (empty(env, 8192, 4096),)


def atomics(env, after):
    def fn(table, rows, values):
        table.index_put_((rows,), values, accumulate=after)

    table, values = (empty(env, n, 1024, dtype=torch.float32) for n in (1024, 8192))
    return fn, (table, empty(env, 8192, dtype=torch.int64), values)


def cuda_graphs_off(env, after):
    return Case(block, inputs(env), compile={"mode": "default" if after else "reduce-overhead"})


def cuda_graph_skipped_for_mutation(env, after):
    cache = empty(env, 2048, 1024)
    if not after:
        torch._dynamo.mark_static_address(cache, guard=False)

    def fn(cache, x, w):
        cache.copy_(norm(x))
        return cache @ w

    return Case(fn, (cache, *inputs(env)), compile={"mode": "reduce-overhead"})


def sync_after_each_kernel(env, after):
    return Case(block, inputs(env), compile={"options": {"triton.debug_sync_kernel": after}})


def blocking_copy_to_host(env, after):
    return lambda x, w: (norm(x), x.sum(-1).to("cpu", non_blocking=not after)), inputs(env)


def around_a_graph(start, finish):
    start, finish = map(torch.compiler.disable, (start, finish))

    def fn(x, w, other):
        pending = start(other)
        y = block(x, w)
        finish(pending)
        return y

    return fn


def eager_collective_blocks(env, after):
    works = []

    def start(x):
        works.append(dist.all_reduce(x, group=env.group, async_op=not after))

    fn = around_a_graph(start, lambda _: after or works.pop().wait())
    return fn, (*inputs(env), empty(env, 4096, 4096))


def eager_collective_is_awaited_at_once(env, after):
    works = []

    def start(x):
        works.append(dist.all_reduce(x, group=env.group, async_op=True))
        if after:
            works[-1].wait()

    return around_a_graph(start, lambda _: works.pop().wait()), (*inputs(env), empty(env, 4096))


def side_stream_is_awaited_at_once(env, after):
    side = torch.cuda.Stream()

    def start(x):
        with torch.cuda.stream(side):
            x.to("cpu", non_blocking=True)
        if after:
            torch.cuda.current_stream().wait_stream(side)

    fn = around_a_graph(start, lambda _: torch.cuda.current_stream().wait_stream(side))
    return fn, (*inputs(env), empty(env, 4096))


def eager_sync(env, after):
    fn = around_a_graph(lambda _: None, lambda _: after and torch.cuda.synchronize())
    return fn, (*inputs(env), None)


@triton.jit
def doubled(pointer, BLOCK: tl.constexpr):
    places = pointer + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places, 2 * tl.load(places))


def triton_kernel_in_eager(env, after):
    size = 32 if after else 1024
    fn = around_a_graph(lambda x: doubled[(4096 // size,)](x, BLOCK=size) and None, lambda _: None)
    return fn, (*inputs(env), empty(env, 4096))


def triton_grid_shrunk(env, after, compiled=False):
    def launch(x):
        doubled[(1 if after else 4,)](x, BLOCK=1024)

    fn = (lambda x, w, other: launch(other)) if compiled else around_a_graph(launch, lambda _: None)
    return fn, (*inputs(env), empty(env, 4096))


def triton_grid_shrunk_in_a_graph(env, after):
    return triton_grid_shrunk(env, after, compiled=True)


def transposed_in_eager(env, after):
    fn = around_a_graph(lambda x: x + (x.t() if after else x), lambda _: None)
    return fn, (*inputs(env), empty(env, 4096, 4096))


def no_longer_pinned(env, after):
    host = torch.empty(4096)
    fn = around_a_graph(lambda x: x.to(env.device, non_blocking=True), lambda _: None)
    return fn, (*inputs(env), host if after else host.pin_memory())


def streams_in_turn(env, after):
    side = torch.cuda.Stream()

    def finish(x):
        if after:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x @ x

    return around_a_graph(lambda x: x, finish), (*inputs(env), empty(env, 1024, 1024))


def causal_lost(env, after):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=not after), heads(env)


def causal_lost_in_eager(env, after):
    def attend(q):
        F.scaled_dot_product_attention(q, q, q, is_causal=not after)

    return around_a_graph(attend, lambda _: None), (*inputs(env), heads(env)[0])


def fast_accumulation_lost(env, after):
    x, w = (empty(env, 1024, 1024, dtype=torch.float8_e4m3fn) for _ in "xw")

    def fn(x, w, scale):
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": not after}
        return torch._scaled_mm(x, w.t(), scale, scale, **options)

    return fn, (x, w, empty(env, 1, dtype=torch.float32)[0])


def convolution_without_tf32(env, after):
    torch.backends.cudnn.allow_tf32 = not after
    x, w = (empty(env, n, 256, side, side, dtype=torch.float32) for n, side in ((32, 56), (256, 3)))
    return lambda x, w: F.conv2d(x, w, padding=1), (x, w)


def flex_tiles_shrunk(env, after):
    options = {"BLOCK_M": 16, "BLOCK_N": 16, "num_stages": 1} if after else None
    return lambda q, k, v: flex_attention(q, k, v, kernel_options=options), heads(env)


def misaligned_input(env, after):
    x = empty(env, 2048 * 1024 + 8)[int(after) :][: 2048 * 1024].view(2048, 1024)
    return block, (x, inputs(env)[1])


def misaligned_input_of_an_aligned_graph(env, after):
    return Case(block, misaligned_input(env, after)[1], warm_up=[inputs(env)])


def no_vector_loads(env, after):
    return Case(block, inputs(env), compile={"options": {"triton.divisible_by_16": not after}})


def narrow_guard(env, after):
    def fn(x, w):
        if after and x.shape[0] % 64:
            return block(x, w)
        return block(x, w)

    x, w = inputs(env)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return fn, (x, w)


def middle_rank(env, after):
    def fn(x):
        return norm(x) / norm(x).abs().amax() if after and env.rank == 2 else norm(x)

    return fn, inputs(env)[:1]


def middle_rank_in_eager(env, after):
    def log(x):
        if after and env.rank == 1:
            x.abs()

    return around_a_graph(log, lambda _: None), (*inputs(env), empty(env, 4096))


def middle_rank_runs_more_often(env, after):
    return graph_runs_more_often(env, after and env.rank in (1, 2))


TOLD = {
    graph_runs_more_often: "runs 12 times a step, not 2",
    much_more_arithmetic: "ops an element",
    atomics: "gained 'atomics'",
    cuda_graphs_off: "CUDA graphs no longer take",
    cuda_graph_skipped_for_mutation: "because: a mutated input",
    sync_after_each_kernel: "gained 'blocks the host'",
    blocking_copy_to_host: "gained 'blocks the host'",
    eager_collective_blocks: "all_reduce lost overlap",
    eager_collective_is_awaited_at_once: "all_reduce lost overlap",
    side_stream_is_awaited_at_once: "to_host lost overlap",
    eager_sync: "1x synchronize",
    triton_kernel_in_eager: "BLOCK=32, not 1024",
    triton_grid_shrunk: "grid=1, not 4",
    triton_grid_shrunk_in_a_graph: "grid=1,1,1, not 4,1,1",
    transposed_in_eager: "now has transposed accesses",
    no_longer_pinned: "gained 'pageable'",
    streams_in_turn: "mm lost overlap",
    causal_lost: "is_causal=its default, not True",
    causal_lost_in_eager: "is_causal=its default, not True",
    fast_accumulation_lost: "use_fast_accum",
    convolution_without_tf32: "allow_tf32=False",
    flex_tiles_shrunk: "BLOCK_M=16",
    misaligned_input: "gained 'unaligned'",
    misaligned_input_of_an_aligned_graph: "the graph needs this input aligned",
    no_vector_loads: "gained 'unaligned'",
    narrow_guard: "only sizes with n%64 == 0",
    middle_rank: "on rank 2",
    middle_rank_in_eager: "1x abs",
    middle_rank_runs_more_often: "on rank 1",
}
"""What the failure must say."""
