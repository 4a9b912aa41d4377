"""Where in the user's code something happened."""

import linecache
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from traceback import walk_stack
from types import FrameType

import torch
from torch import fx

from holdall.errors import InputError

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}")
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')


class CaptureError(InputError):
    """A model does something that a graph cannot."""


def users_frame(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """In a traceback's words, the model's innermost frame that is the user's, or else its innermost `forward`."""
    found = None
    for frame, line in walk_stack(sys._getframe()) if frames is None else frames:
        code = frame.f_code
        if frame.f_globals.get("__package__") == __package__ and code.co_name == "forward":
            break  # the model was called from here
        if not code.co_filename.startswith(_LIBRARIES) and not code.co_filename.endswith("contextlib.py"):
            found = code, line
            break
        if code.co_name == "forward":
            found = found or (code, line)
    if not found:
        return ""
    code, line = found
    text = linecache.getline(code.co_filename, line).strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {text}\n'


def located(stack: str) -> str:
    """A traceback's last frame, on one line. It has no folder, since it goes into saved models."""
    if not (frames := _FRAME.findall(stack)):
        return "the model"
    file, line, code = frames[-1]
    return f"{Path(file).name}:{line}" + (f" `{code}`" if code else "")


def source_of(node: fx.Node) -> str:
    return located(node.meta.get("stack_trace") or "")
