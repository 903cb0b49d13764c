"""Inside the program: write down each graph as it is compiled, since the process may be killed."""

import dataclasses
import json
import os
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from ..capture import Recorder
from ..plan import Graph
from ..scheduler import fixed_scheduler
from ..targets.gpus import device_model
from .launch import FOLDER_VARIABLE, SCHEDULER_VARIABLE

_until_exit = ExitStack()


def start() -> None:
    def write(graph: Graph) -> None:
        joined = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if joined else int(os.environ.get("RANK", 0))
        on_gpu = torch.cuda.is_initialized()
        record = {
            "rank": dataclasses.asdict(
                dataclasses.replace(recorder.rank_plan(rank), graphs=[graph])
            ),
            "world_size": dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1)),
            "torch": str(torch.__version__),
            "device": device_model(torch.cuda.get_device_name()) if on_gpu else "cpu",
        }
        folder = Path(os.environ[FOLDER_VARIABLE])
        if folder.is_dir():  # A process that outlives the program has nobody to tell.
            with open(folder / f"{os.getpid():010}.jsonl", "a") as file:
                print(json.dumps(record), file=file)

    if os.environ[SCHEDULER_VARIABLE] == "fixed":
        _until_exit.enter_context(fixed_scheduler())
    recorder = _until_exit.enter_context(Recorder(on_graph=write))
