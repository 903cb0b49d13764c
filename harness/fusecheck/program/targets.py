"""Inside the program: making this process a rank of the target that was asked for."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ..capture.step.tape import OTHER_THREADS
from ..capture.step.watch import EagerWatch
from ..common.patches import Patches
from .journal import Journal
from .request import SCHEDULER_VARIABLE, TRACE_VARIABLE, WhenImported


def set_up_target(
    target: str,
    patches: Patches,
    journal: Journal,
    watch: EagerWatch,
    folder: Path,
    when_imported: WhenImported,
) -> None:
    """`folder` is this rank's, and the one around it is shared by all ranks."""
    if target == "described":
        _set_up_described(patches, journal, watch, folder.parent, when_imported)
        return

    def file_store(host: str, port: int, *args: Any, **kwargs: Any) -> Any:
        """torch's own store would listen on every interface."""
        return dist.FileStore(str(folder.parent / f"store-{port}"), -1)

    patches.replace(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", file_store)


def _set_up_described(
    patches: Patches, journal: Journal, watch: EagerWatch, shared: Path, when_imported: WhenImported
) -> None:
    from torch._subclasses.fake_tensor import FakeTensorMode

    from ..targets.described import checkpoints, distributed, driver, libraries, runtime, tensors
    from ..targets.described.mailbox import Mailbox
    from ..targets.described.values import Values
    from ..targets.description import Description

    libraries.load_empty_driver()
    driver.install_fake_driver(
        Description.of_this_rank(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def note_invention(line: str) -> None:
        if not watch.is_setting_up:  # DDP reads back the order of its buckets, as it has sent it.
            journal.write("invented", line)

    values = Values(note_invention)
    values.on_read = watch.add_read
    values.on_other_thread = lambda: watch.tape.unseen.setdefault(OTHER_THREADS)
    tensors.fake_cuda_tensors(patches, mode, values)
    runtime.fake_cuda_runtime(patches)
    runtime.answer_from_ledger(patches, watch.tape.ledger)
    mailbox = Mailbox(shared, is_bystander=TRACE_VARIABLE in os.environ)
    distributed.fake_process_groups(patches, mailbox, values.note_invention)
    patches.enter_context(torch.autograd.set_multithreading_enabled(False))
    checkpoints.save_and_load_tensors(patches, mode)
    when_imported(
        "torch.distributed.checkpoint", partial(checkpoints.plan_checkpoints_alone, patches)
    )

    def generate_code(_: ModuleType) -> None:
        from ..targets.described.codegen import generating_code

        patches.enter_context(generating_code(mode, partial(journal.write, "note")))
        if os.environ[SCHEDULER_VARIABLE] == "stock":  # The fixed scheduler needs no enabling.
            note_groups = partial(_note_if_not_enabled, journal)
            patches.wrap(dist._symmetric_memory, "is_symm_mem_enabled_for_group", note_groups)

    when_imported("torch._inductor.compile_fx", generate_code)
    # transformers takes a fake tensor for a sign of tracing, and then masks all its attention.
    when_imported(
        "transformers.utils.import_utils",
        lambda utils: vars(utils).update(is_fake_tensor=lambda tensor: False),
    )


def _note_if_not_enabled(journal: Journal, stock: Callable[[str], bool], group: str) -> bool:
    """A described GPU has symmetric memory for all groups. A real one must be told, to 2.14."""
    must_be_told = "_group_name_to_store" in stock.__code__.co_names
    if must_be_told and group not in dist._symmetric_memory._group_name_to_store:
        journal.write(
            "note",
            "on a GPU, stock async TP fuses nothing until the program calls "
            "enable_symm_mem_for_group: this plan is the one after that call",
        )
    return stock(group)
