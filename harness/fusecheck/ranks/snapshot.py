"""Where this rank's main thread is, seen from another thread."""

import re
import sys
import threading
import traceback

from ..targets.execution.executor import Executor
from ..targets.execution.failures import short_stack
from ..targets.peers import collectives_issued
from .status import Snapshot

_WAITS = re.compile(
    r"wait_tensor|work\.wait\(|synchronize|barrier|c10d|funcol|symm_mem|\bdist\.\w+\(|_exchange\("
)


def take_snapshot(executor: Executor) -> Snapshot:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    waiting = any(_WAITS.search(f"{frame.name}( {frame.line}") for frame in frames[-3:])
    stack = short_stack(frames)
    if frames[-1].name == "_exchange":
        stack = f"{stack}\n  in fusecheck, waiting for the other ranks".lstrip("\n")
    barriers = executor.peers.barriers if executor.peers else 0
    return Snapshot(stack, True, collectives_issued(), barriers, waiting)
