"""Workloads in which `after` makes an edit that counting launches would misjudge."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusecheck import Case
from suites.harness.step.edits import atomics, block, empty, heads, inputs, norm


def one_huge_row(env, after):
    """A split reduction becomes one block that sums 64M elements alone."""
    options = {"split_reductions": not after}
    return Case(lambda x: x.float().sum(), (empty(env, 8192, 8192),), compile={"options": options})


def norm_no_longer_sharded(env, after):
    """Sequence parallelism is undone, so each rank norms all tokens."""

    def gather(y):
        return funcol.all_gather_tensor(y, 0, env.group)

    def fn(x, w):
        return (norm(gather(x)) if after else gather(norm(x))) @ w

    return fn, (empty(env, 2048, 4096), empty(env, 4096, 8192))


def slower_attention_backend(env, after):
    def fn(q, k, v):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if after else SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return fn, heads(env)


def deterministic_fallback(env, after):
    torch.use_deterministic_algorithms(after)
    return atomics(env, True)


def became_static(env, after):
    def fn(x, w):
        return block(x, w) * (len(range(int(x.shape[0]))) if after else 2048)

    x, w = inputs(env)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return fn, (x, w)


def logits_of_every_token(env, after):
    """The launches are the same, and so are the inputs. Only the sizes between them grow."""

    def fn(x, w):
        return block(x, w)[-8:] if after else block(x[-8:], w)

    return fn, (empty(env, 8192, 4096), empty(env, 4096, 32768))


def gradients_lose_bucket(env, after, layers=6):
    torch._inductor.config.bucket_all_reduces_fx = "none" if after else "all"

    def fn(xs, errors):
        gradients = [x.t() @ error for x, error in zip(xs, errors, strict=True)]
        return [funcol.all_reduce(gradient, "avg", env.group) * 0.5 for gradient in gradients]

    return fn, [[empty(env, 4096, 2048) for _ in range(layers)] for _ in range(2)]


def graph_break_removed(env, after):
    def fn(x, w):
        y = block(x, w).relu()
        if not after:
            torch._dynamo.graph_break()
        return block(y, w).relu()

    return fn, [x.requires_grad_() for x in inputs(env)]


def split_reduction_gained(env, after):
    return one_huge_row(env, not after)


def eager_collective_in_bf16(env, after):
    dtype = torch.bfloat16 if after else torch.float32
    hook = torch.compiler.disable(lambda g: dist.all_reduce(g, group=env.group))

    def fn(x, w, g):
        y = block(x, w)
        hook(g)
        return y

    return fn, (*inputs(env), empty(env, 4096, 4096, dtype=dtype))


def larger_batch(env, after):
    return block, (empty(env, 4096 if after else 2048, 1024), empty(env, 1024, 1024))


def smaller_batch(env, after):
    return larger_batch(env, not after)


def batch_that_splits_a_sum(env, after):
    return lambda x: x.float().sum(0), (empty(env, 65536 if after else 16, 256),)


VERDICTS = {
    one_huge_row: "regression",
    norm_no_longer_sharded: "regression",
    slower_attention_backend: "regression",
    deterministic_fallback: "regression",
    became_static: "regression",
    logits_of_every_token: "regression",
    gradients_lose_bucket: "regression",
    graph_break_removed: "improvement",
    split_reduction_gained: "improvement",
    eager_collective_in_bf16: "improvement",
    larger_batch: "neutral",
    smaller_batch: "neutral",
    batch_that_splits_a_sum: "neutral",
}
ON_FOUR_RANKS = norm_no_longer_sharded, gradients_lose_bucket, eager_collective_in_bf16
