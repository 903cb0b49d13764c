"""The time of a matmul of few tokens, which is mostly that of loading its weights."""

import math

from .device import Device
from .work import Work

FEW_TOKENS, CUBLAS = "few_tokens", "cublas"


def microseconds(work: Work, device: Device) -> float:
    streaming = (work.read + work.written) / (0.88 * device.bytes_per_microsecond)
    if work.kind == CUBLAS:
        return 4.5 + streaming
    per_sm = (work.read + work.reread / 3) / work.rows * math.ceil(work.rows / device.sm_count)
    return 2.5 + max(streaming, per_sm / 30e3) + 0.3 * work.ops.get("statistics", 0)
