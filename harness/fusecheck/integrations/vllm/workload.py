"""From the workload's parameters to a case that runs vLLM's engine on the described GPU."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ...common.errors import UsageError
from ...common.patches import Patches
from ...targets.described import values
from ...targets.described.tensors import fake_cuda_tensors
from ...targets.execution.steps import CallSteps, Driver
from ...targets.interpreter import CannotInterpret
from ...targets.interpreter.tensors import BackedMode
from ...workload import Env
from .hub import folder_of
from .loading import import_vllm


def served(
    env: Env,
    path: str,
    layers: int | None,
    tokens: int,
    context: int | None,
    engine: dict[str, Any],
) -> Driver:
    mode = active_fake_mode()
    if mode is None:
        raise UsageError(
            "vLLM's model is only compiled, never run: use a described target, like h100"
        )
    if isinstance(mode, BackedMode):
        raise CannotInterpret("vLLM's ops run only on a GPU")
    folder = folder_of(path)
    with _as_worker(mode):
        import_vllm()
        from .config import engine_config
        from .engine import Session

        config = engine_config(folder, tokens, context, engine, env.world_size, env.rank)
    session = Session(config, env.rank, layers, tokens, context)

    def drive(steps: CallSteps) -> None:
        with _as_worker(mode) as patches:
            mode.values.on_read = steps.watch.add_read
            session.run(steps, patches)

    return Driver(drive, (), complete=session.complete)


@contextmanager
def _as_worker(mode: Any) -> Iterator[Patches]:
    """Host tensors are real, as vLLM's scheduler and model runner need them."""
    with unset_fake_temporarily(), Patches() as patches:
        fake_cuda_tensors(patches, mode, values.Values())
        os.environ["VLLM_CACHE_ROOT"] = patches.enter_context(tempfile.TemporaryDirectory())
        yield patches
