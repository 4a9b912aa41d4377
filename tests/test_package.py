import subprocess
import sys

import pytest

import holdall


def test_importing_holdall_loads_neither_torch_nor_llvm():
    program = "import sys, holdall; holdall.HoldallError; print({'torch', 'llvmlite.binding'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_every_public_name_loads():
    assert all(getattr(holdall, name) for name in holdall.__all__)
    with pytest.raises(AttributeError, match="EmbedingBag"):
        holdall.EmbedingBag  # noqa: B018
