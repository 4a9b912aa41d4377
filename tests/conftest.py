import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from holdall.codegen import Target, targeting

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Tests compile into a cache of their own, which the processes they start share."""
    if hasattr(config, "workerinput"):  # one of several processes, which has inherited all this
        return
    if config.getoption("numprocesses", None):
        os.environ["OMP_WAIT_POLICY"] = "passive"  # or each one's idle threads would spin on the others' cores
    folder = tempfile.TemporaryDirectory(prefix="holdall-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["HOLDALL_CACHE_DIR"] = folder.name
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder.name, "inductor")


@pytest.fixture(params=[4, 8, 16], ids="{}-lanes".format)
def lanes(request):
    """Generates code for each width of vector, with no instruction that a real CPU of that width would lack."""
    host, count = Target.host(), request.param
    if count >= host.lanes:  # LLVM splits vectors that are too wide, so the generators' logic is tested all the same
        target = host._replace(lanes=count)
    else:
        target = Target.of(host.triple, "x86-64", "+avx,+avx2,+fma,+f16c" if count == 8 else "")
    with targeting(target):
        yield count


@pytest.fixture
def threads():
    """Sets torch's count of threads for one test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
