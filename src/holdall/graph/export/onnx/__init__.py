"""A model as an ONNX file of standard operators."""

import os
from importlib.util import find_spec
from pathlib import Path

from holdall.errors import HoldallError, InputError
from holdall.graph.model import Model
from holdall.graph.stored.atomic import require_writable


def export_onnx(model: Model, out: str | os.PathLike[str]) -> list[Path]:
    """Write the file `out`, and past 2 GB its weights beside it as `out`.data. Gives the paths."""
    if not find_spec("onnx"):
        raise HoldallError("exporting to ONNX needs the onnx package: pip install onnx")
    from holdall.graph.export.onnx.files import write
    from holdall.graph.export.onnx.translation import translate

    path = Path(out)
    require_writable(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file, such as {path / 'model.onnx'}")
    graph, net = translate(model._graph, model._signature)
    return write(graph, net.initializers, path)
