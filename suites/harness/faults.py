"""A workload in which one rank goes wrong in a chosen way."""

import ctypes
import os
import re
import signal
import sys
import time

import torch
import torch.distributed._functional_collectives as funcol


def _ignore_sigterm_and_sleep(x):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3600)


def _index_out_of_bounds(x):
    x[torch.tensor([1 << 20], device=x.device)].cpu()


def _raise(x):
    raise ValueError("the weights are missing")


ACTIONS = {
    "exception": _raise,
    "segfault": lambda x: ctypes.string_at(0),
    "sigkill": lambda x: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda x: os._exit(0),
    "out_of_memory": lambda x: torch.empty(1 << 46, device=x.device),
    "cuda_error": _index_out_of_bounds,
    "hang": lambda x: time.sleep(3600),
    "hang_with_gil": lambda x: re.match(r"(a+)+b", "a" * 64),
    "ignores_sigterm": _ignore_sigterm_and_sleep,
    "prints_100_mb": lambda x: sys.stdout.writelines("x" * 999 + "\n" for _ in range(100_000)),
}
HANGS = ("hang", "hang_with_gil", "ignores_sigterm", "skips_collective")
MESSAGES = {
    "exception": "ValueError: the weights are missing",
    "segfault": "killed by SIGSEGV",
    "sigkill": "killed by SIGKILL",
    "exit": "exited with status 0",
    "out_of_memory": "allocate",
    "cuda_error": "device-side assert",
    "prints_100_mb": "printed 100 MB",
    "wrong_order": "collectives in different orders",
    **dict.fromkeys(HANGS, "did not arrive"),
}
_pending = []


@torch.library.custom_op("fusecheck_tests::misbehave", mutates_args=())
def misbehave(x: torch.Tensor) -> torch.Tensor:
    while _pending:
        print("last words")
        _pending.pop()(x)
    return x.clone()


misbehave.register_fake(torch.empty_like)


def faulty(env, fault=None, culprit=1, stamp=None):
    """`stamp` is a file that gets the culprit's process id just before the fault."""
    fault = fault if env.rank == culprit else None
    _pending[:] = [ACTIONS[fault]] if fault in ACTIONS else []
    if fault and stamp:
        _pending.append(lambda x: _write_pid(stamp))

    def fn(x):
        x = misbehave(x)
        if fault == "wrong_order":
            return funcol.all_gather_tensor(
                funcol.reduce_scatter_tensor(x, "sum", 0, env.group), 0, env.group
            )
        x = funcol.all_gather_tensor(x, 0, env.group)
        return (
            x
            if fault == "skips_collective"
            else funcol.reduce_scatter_tensor(x, "sum", 0, env.group)
        )

    return fn, (torch.randn(24, device=env.device),)


def _write_pid(path):
    with open(path, "w") as file:
        file.write(str(os.getpid()))
