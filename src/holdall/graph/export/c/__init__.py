"""A model as an object file, a header and its weights, for a C program to link."""

import os
import re
from pathlib import Path

from holdall.errors import InputError
from holdall.graph.export.c import entries
from holdall.graph.export.c.bundle import Bundle
from holdall.graph.export.c.cpus import default_cpu, target_of
from holdall.graph.export.c.header import header
from holdall.graph.export.c.refusals import Catalog
from holdall.graph.model import Model
from holdall.graph.stored.atomic import replacing_all, require_writable


def export_c(model: Model, out: str | os.PathLike[str], *, cpu: str | None = None, name: str = "model") -> list[Path]:
    """Write `name`.h, `name`.o and `name`.weights into the folder `out`, and give their paths.

    `cpu` is "native" or one of `cpus.CPUS`. Every name in the header starts with `name`.
    """
    from holdall.codegen import llvm

    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"a bundle's name must be a letter and then letters, digits or underscores, not {name!r}")
    cpu = default_cpu() if cpu is None else cpu
    target = target_of(cpu)
    paths = [Path(out, f"{name}.{suffix}") for suffix in ("h", "o", "weights")]
    for path in paths:
        require_writable(path)
        if path.is_dir():
            raise InputError(f"cannot write {path}, since it is a folder")

    bundle = Bundle.of(model, name)
    spec = entries.Spec(bundle, Catalog())
    source = llvm.linked({bundle.symbol(each.name): each.ir(spec, target) for each in (entries.measure, entries.run)})
    code = llvm.Module(source, target).object_file()
    with replacing_all(paths[::-1]) as (weights_file, object_file, header_file):
        header_file.write(header(bundle, cpu, target, spec.catalog).encode())
        object_file.write(code)
        bundle.weights.write(weights_file)
    return paths
