import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.ranks import LOOPBACK

EXAMPLES = Path(__file__).parents[2] / "examples"
NO_NAMESPACES = 77

pytestmark = pytest.mark.long


def test_the_example_resumes_in_one_plain_process(tmp_path):
    for done, steps in ((0, 2), (2, 3)):
        command = [sys.executable, EXAMPLES / "resumable.py", tmp_path / "checkpoint", "--steps", str(steps)]
        out = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}, text=True)
        assert f"starting after step {done}\nsaved step {steps}," in out


@pytest.mark.skipif(sys.platform != "linux", reason="network namespaces are Linux's")
def test_two_hosts_are_cut_apart_and_three_ranks_resume():
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(["bash", EXAMPLES / "two_hosts.sh"], env=environment, capture_output=True, text=True)
    if done.returncode == NO_NAMESPACES:
        pytest.skip(done.stderr.strip())
    print(done.stdout)
    assert done.returncode == 0, done.stderr
