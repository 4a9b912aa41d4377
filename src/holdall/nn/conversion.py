"""Swapping the tables of an existing model for holdall's."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from holdall.errors import InputError
from holdall.nn.collections import EmbeddingBagCollection, EmbeddingCollection
from holdall.nn.configured import TableSet
from holdall.nn.embeddings import Embedding, EmbeddingBag
from holdall.nn.plan import FLOAT_DTYPES
from holdall.nn.table import Table

Model = TypeVar("Model", bound=nn.Module)

_NAMESAKES: dict[type, type[Table]] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}


def convert(model: Model) -> Model:
    """Turn every `nn.Embedding`, `nn.EmbeddingBag` and TorchRec collection in the model into holdall's, in place.

    Modules and parameters stay the same objects, so weights, ties, hooks and state_dict keys are kept. Subclasses,
    whose behaviour is their own, are left as they are. If anything cannot be converted, nothing is.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"convert takes a torch module, not {type(model).__name__}")
    changes: list[Callable[[], None]] = []
    claimed: set[nn.Module] = set()
    for path, module in model.named_modules():
        name = path or type(module).__name__
        if type(module) in _NAMESAKES and module not in claimed:
            _require_fit(name, module)
            changes.append(_to_namesake(name, module))
        elif replacement := _replacement(name, module):
            for child_path, child in module.named_modules(prefix=name):
                if type(child) in _NAMESAKES:
                    _require_fit(child_path, child)
                    claimed.add(child)
            changes.append(_to_collection(module, replacement))
    for change in changes:
        change()
    return model


def _require_fit(name: str, module: Any) -> None:
    weight = module.weight
    if weight.dtype not in FLOAT_DTYPES:
        raise InputError(f"cannot convert {name}: it is {weight.dtype}, not float32, float16 or bfloat16")
    if not weight.is_contiguous():
        raise InputError(f"cannot convert {name}: its weight is not contiguous")
    if hasattr(weight, "_optimizer_classes"):
        raise InputError(
            f"cannot convert {name}: it has an optimizer from apply_optimizer_in_backward. Convert the model "
            "without one, then give its parameters to a holdall.optim optimizer with in_backward=True"
        )


def _replacement(name: str, module: Any) -> TableSet | None:
    """For one of TorchRec's collections, an empty one of ours."""
    home, kind = type(module).__module__, type(module).__name__
    if home == "torchrec.modules.embedding_modules" and kind == "EmbeddingBagCollection":
        return EmbeddingBagCollection(module.embedding_bag_configs(), module.is_weighted(), device="meta")
    if home == "torchrec.modules.embedding_modules" and kind == "EmbeddingCollection":
        return EmbeddingCollection(module.embedding_configs(), device="meta", need_indices=module.need_indices())
    if home.startswith("torchrec.") and kind.startswith(("FusedEmbedding", "ShardedEmbedding")):
        raise InputError(f"cannot convert {name}, a {kind} with an optimizer of its own: convert the plain collection")
    return None


def _to_namesake(name: str, module: Any) -> Callable[[], None]:
    def change() -> None:
        module.__class__ = _NAMESAKES[type(module)]
        module.rename(name)

    return change


def _to_collection(module: Any, replacement: TableSet) -> Callable[[], None]:
    def change() -> None:
        for name, table in getattr(replacement, replacement._TABLES).items():
            original = getattr(module, replacement._TABLES)[name]
            original.__class__, original.config = type(table), table.config
            original.rename(name)
        own = {name: value for name, value in vars(replacement).items() if name not in vars(nn.Module())}
        module.__class__ = type(replacement)
        vars(module).update(own)

    return change
