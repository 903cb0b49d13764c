"""Run a program on a real GPU, with nothing of fusecheck's, and measure its third step.

`profile_step.py OUT SCRIPT ARGS...` writes the allocator's peaks to `OUT.json`, and the profiler's
trace to `OUT.trace.json.gz`. `check_steps.py` runs it, and compares them with a Plan.
"""

import itertools
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

MEASURED_STEP = 3


def main(out: str, *command: str) -> None:
    profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
    numbers = itertools.count(1)

    def after_step(*_: Any) -> None:
        number = next(numbers)
        torch.cuda.synchronize()
        if number == MEASURED_STEP - 1:
            torch.cuda.reset_peak_memory_stats()
            profile.start()
        elif number == MEASURED_STEP:
            profile.stop()
            peaks = {
                "peak_bytes": torch.cuda.max_memory_allocated(),
                "reserved_bytes": torch.cuda.max_memory_reserved(),
            }
            if os.environ["RANK"] == "0":
                Path(f"{out}.json").write_text(json.dumps(peaks))
                profile.export_chrome_trace(f"{out}.trace.json.gz")
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os._exit(0)

    register_optimizer_step_post_hook(after_step)
    # torch's own store would listen on every interface.
    store = torch.distributed.FileStore(f"{out}.store", -1)
    vars(sys.modules["torch.distributed.rendezvous"])["_create_c10d_store"] = lambda *_: store
    sys.argv, sys.path[0] = list(command), str(Path(command[0]).parent)
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
