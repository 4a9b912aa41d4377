"""Running the user's model without leaving a mark on it, and holding the compiled one against it."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from holdall.capture.arguments import Call, is_jagged, is_keyed, tensors_in
from holdall.nn.table import Table, weights_of


@contextmanager
def restoring(model: Callable[..., Any]) -> Iterator[None]:
    """Put back the attributes of the model, and of any module that it calls: a cache would keep a tracer's tensor."""
    thread, saved = threading.get_ident(), dict[int, tuple[dict[str, Any], dict[str, Any]]]()

    def note(module: object, _: object = None) -> None:
        if isinstance(module, nn.Module) and threading.get_ident() == thread and id(vars(module)) not in saved:
            for each in module.modules():
                for attributes in (vars(each), each._buffers):
                    saved.setdefault(id(attributes), (attributes, {**attributes}))

    note(getattr(model, "__self__", model))
    try:
        with nn.modules.module.register_module_forward_pre_hook(note):
            yield
    finally:
        for attributes, before in saved.values():
            for added in attributes.keys() - before.keys():
                del attributes[added]
            attributes.update(before)


@contextmanager
def frozen(model: Callable[..., Any]) -> Iterator[None]:
    """Its id maps take no new ids meanwhile, and its tables on disk that have none get all their rows."""
    thread = threading.get_ident()

    def freeze(module: object, _: object = None) -> None:  # a function shows its modules only as it calls them
        for table, _ in _on_demand(module) if threading.get_ident() == thread else ():
            table.training = False

    with restoring(model), nn.modules.module.register_module_forward_pre_hook(freeze):
        freeze(owner := getattr(model, "__self__", model))
        for table, directory in _on_demand(owner):
            directory.use_all(weights_of([table])[0])
        yield


def _on_demand(model: object) -> list[tuple[Table, Any]]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [(each, each._directory) for each in modules if isinstance(each, Table) and each._directory]


def warn_if_unlike(compiled: Callable[..., Any], model: Callable[..., Any], call: Call, tolerance: float) -> None:
    """No tracer sees all that Python does: a test of an argument's type, say, or state in an attribute.

    So the model runs on the example, twice for the sake of state. `tolerance` is a share of a result's largest number.
    """
    with restoring(model), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            results = [_results(each, call) for each in (compiled, model, model)]
        except (IndexError, ValueError, RuntimeError):  # an example may be of the right form and yet hold nonsense
            return
    for wanted in results[1:]:
        if difference := _difference(results[0], wanted, tolerance):
            message = f"on its example, the compiled model differs from the original: {difference}"
            warnings.warn(message, stacklevel=3)
            break


def _results(model: Callable[..., Any], call: Call) -> list[Tensor]:
    args, kwargs = tree_map_only(Tensor, Tensor.clone, call, is_leaf=lambda item: is_jagged(item) or is_keyed(item))
    return [*tensors_in(model(*args, **kwargs))]


def _difference(results: list[Tensor], originals: list[Tensor], tolerance: float) -> str | None:
    if len(results) != len(originals):
        return f"it gives {len(results)} tensors, not {len(originals)}"
    for number, (got, wanted) in enumerate(zip(results, originals, strict=True)):
        if got.squeeze().shape != wanted.squeeze().shape:  # `squeeze()` keeps a batch of 1
            return f"result {number} has the shape {[*got.shape]}, not {[*wanted.shape]}"
        got, wanted = got.double().flatten(), wanted.double().flatten()
        scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if len(wanted) else 0
        for place in (~got.isclose(wanted, 0, tolerance * (scale + 0.1), equal_nan=True)).nonzero()[:1, 0]:
            return f"result {number} has {got[place]:.6g} where the original has {wanted[place]:.6g}"
    return None
