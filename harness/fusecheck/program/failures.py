"""Why a rank of a program failed, with the way out where the described GPU is the cause."""

import re
import signal
from pathlib import Path

from ..common.errors import FusecheckError, RankError, UsageError
from .journal import processes
from .request import ProgramRequest

_LOG_LINES, _INVENTED_LINES = 15, 5
_SKIP = "skip it while FUSECHECK_DESCRIBED_GPU is set"
_WAYS_OUT = {
    r"no fake impl|UnsupportedOperatorException|with (Meta|meta) tensors|'Meta' backend": (
        "This op has no fake implementation, so its result's shape is unknown without a GPU. "
        f"Give it one with torch.library.register_fake, or {_SKIP}."
    ),
    r"Cannot access data pointer|data is not allocated|has no storage|data_ptr|__dlpack__"
    r"|Segmentation fault": (
        "An extension reads the memory of a GPU tensor, and a described GPU has none. Wrap the "
        "call in torch.library.custom_op, and give that a fake implementation with register_fake."
    ),
    r"RecompileLimit": (
        "Dynamo would stop compiling this function, and the rest would run in eager unnoticed. "
        "TORCH_LOGS=recompiles shows the guards that fail."
    ),
    r"NVIDIA driver|CUDA driver|No CUDA GPUs|no CUDA-capable|libcuda|NVML|nvidia-ml-py|cudaError": (
        f"This needs the CUDA driver itself, which is not described: {_SKIP}."
    ),
}


def _is_users(frame: str) -> bool:
    return not re.search(r"/(torch|harness/fusecheck|site-packages/fusecheck)/", frame)


def failure_of(program: ProgramRequest, rank: int, folder: Path, status: int) -> FusecheckError:
    journals = list(processes(folder))
    failed = (journal.raised for journal in journals if journal.raised)
    raised = min(failed, key=lambda raised: raised.at, default=None)
    if raised and raised.wrong_usage:
        return UsageError(raised.summary)
    if raised:
        what, details = raised.summary, raised.traceback
    else:
        killed = f"was killed by {signal.strsignal(-status)}" if status < 0 else None
        what = f"{program.name} {killed or f'exited with status {status}'}"
        said = (folder / "log").read_text(errors="replace").splitlines()
        stacks = [x for file in folder.glob("*.crash") for x in file.read_text().splitlines()]
        frames = [line for line in stacks if line.startswith("  File ") and _is_users(line)]
        details = "\n".join([*said[-_LOG_LINES:], *frames[:_LOG_LINES]])
    invented = [line for journal in journals for line in journal.invented]
    advice = next((way for sign, way in _WAYS_OUT.items() if re.search(sign, what)), None)
    if advice is None and invented:
        lines = "".join(f"\n  {line}" for line in invented[-_INVENTED_LINES:])
        advice = (
            f"Before that, these lines read values that the described GPU had to invent:{lines}\n"
            f"If the program took a wrong branch on one, {_SKIP}, or record it on a GPU."
        )
    return RankError(rank, what, "\n".join(filter(None, (details, advice))))
