"""Whose code a running frame is."""

import linecache
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

import torch

_OURS = str(Path(__file__).parents[1]) + "/"
_LIBRARIES = (_OURS, str(Path(torch.__file__).parent) + "/", "<frozen ", "<eval_with_key>")
_STANDARD = sysconfig.get_path("stdlib") + "/"


def is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not (standard or file.startswith(_LIBRARIES) or "/triton/runtime/" in file)


def line_at(file: str, number: int) -> str:
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def users_frame() -> FrameType | None:
    """The innermost running frame that is neither ours, torch's nor Python's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if is_users(frame.f_code.co_filename)), None)
