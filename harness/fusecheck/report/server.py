"""What `explain` tells of an inference server beside its step."""

from collections.abc import Iterator

from ..common.text import count, duration, megabytes
from ..plan import Plan


def server_lines(plan: Plan) -> Iterator[str]:
    step = plan.ranks[0].step
    if not (plan.server and step and step.serving):
        return
    server, batch, layers = plan.server, step.serving.batch, step.serving.layers
    what = f"a prefill of {count(batch.tokens, 'token')}"
    if batch.is_decode:
        what = f"a decode of {count(batch.requests, 'request')} at a context of {batch.context}"
    whole = sum(layer.stands_for for layer in layers)
    cut = f"; {len(layers)} layers were built, and time and memory are for all {whole}"
    yield f"{server.engine}: {what}" + cut * (whole > len(layers))
    if server.kv_cache_bytes > 0:
        room = f"{megabytes(server.kv_cache_bytes)} on each rank"
        yield f"  the KV cache gets {room}, for about {server.kv_cache_tokens:,} tokens"
    else:
        yield f"  no room is left for a KV cache: {megabytes(-server.kv_cache_bytes)} are lacking"
    if server.passes:
        yield "  matches: " + ", ".join(f"{name} {times}" for name, times in server.passes.items())
    if server.batches and server.batches[0].serving:
        yield f"  decode at a context of {server.batches[0].serving.batch.context}:"
        yield f"  {'requests':>10} {'step':>10} {'tokens/s':>10}"
        for requests, time in plan.batch_times().items():
            yield f"  {requests:>10} {duration(time):>10} {1e6 * requests / time:>10,.0f}"
