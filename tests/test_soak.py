import sys
from pathlib import Path

import pytest
import torch

import holdall
from tests.cases import config


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
@pytest.mark.parametrize("compiled", [False, True])
def test_memory_is_flat_over_many_steps_of_changing_batches(compiled):
    tables = holdall.EmbeddingBagCollection([config(name, 10_000, 32) for name in "ab"])
    optimizer = holdall.optim.Adam(tables.parameters())
    run = torch.compile(tables, fullgraph=True, dynamic=True) if compiled else tables
    for step in range(12_000):
        if step == 2_000:
            settled = resident_megabytes()
        lengths = torch.randint(5, (2 * (100 + step * 37 % 3000),))
        batch = holdall.KeyedJaggedTensor(["a", "b"], torch.randint(10_000, (int(lengths.sum()),)), lengths=lengths)
        run(batch).values().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert resident_megabytes() - settled < 20
