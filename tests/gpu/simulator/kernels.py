"""The two ways to run a Triton kernel on the device."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.simulator.memory import allocations
from tests.gpu.simulator.stream import enqueue


def _launch(name, kernel, arguments):
    """Enqueues `kernel(arguments)`, whose tensors may lie at any depth."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    blanks = tree_map_only(Tensor, lambda _: ..., arguments)

    def run(*aliases):
        supply = iter(aliases)
        kernel(tree_map_only(type(...), lambda _: next(supply), blanks))

    enqueue(name, tensors, run)


def interpret_kernels():
    """Has Triton's interpreter work in place, since kernels follow addresses. Needs `TRITON_INTERPRET=1`."""
    from triton.runtime import interpreter

    interpret = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        _launch(executor.fn.__name__, lambda given: interpret(executor, *given[0], **given[1]), (args, kwargs))

    interpreter.GridExecutor.__call__ = launch
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None

    # Half its time would go on patching the language anew at each call, and on overflow checks that it discards.
    builder = interpreter.interpreter_builder
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It gives a comparison the type of its operands, so a scalar one would spread to integers, which are no mask.
    def splat(shape, scalar, splat=builder.create_splat):
        return splat(shape, replace(scalar, dtype=interpreter.tl.int1) if scalar.data.dtype == bool else scalar)

    builder.create_splat = splat


def emulate_kernels():
    """Compiles kernels as for a GPU and runs their PTX, which may touch live allocations alone."""
    from tests.gpu.simulator import driver, ptx

    def emulate(compiled, grid, arguments):
        ptx.run(compiled, grid, arguments, [(start, start + size) for start, size in allocations.copy().items()])

    driver.install(launch=lambda compiled, grid, args: _launch(compiled.name, partial(emulate, compiled, grid), args))
