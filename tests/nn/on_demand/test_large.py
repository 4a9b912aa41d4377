"""A table that is larger than memory."""

import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import holdall
from tests.systems import needs_on_disk

ROWS, WIDTH, TOUCHED, BATCH = 125_000_000, 128, 6 * 10**9 // 512 + 1, 50_000  # 64 GB, and 6 GB of it


def built(folder, mapped):
    id_map = holdall.IdMap() if mapped else None
    tables = holdall.EmbeddingBagCollection(
        [holdall.EmbeddingBagConfig(ROWS, WIDTH, "a", id_map=id_map, storage=holdall.OnDisk(folder))]
    )
    return tables, holdall.optim.RowWiseAdagrad(tables.parameters(), lr=0.1)


def look_up(tables, numbers, mapped):
    """Without a map, ids come in stretches all over the table."""
    ids = numbers * 0x2545F4914F6CDD1D if mapped else numbers // 1000 * 10_000 + numbers % 1000
    return tables(holdall.KeyedJaggedTensor(["a"], ids, offsets=torch.arange(len(ids) + 1))).values()


def digests(tables, mapped):
    with torch.no_grad():
        return [look_up(tables, each, mapped).double().sum().item() for each in torch.arange(TOUCHED).split(BATCH)]


def main(folder, mapped):
    peak = 0

    def watch():
        nonlocal peak
        while True:
            peak = max(peak, 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    tables, optimizer = built(folder / "table", mapped)
    for start in range(0, TOUCHED, BATCH):
        stop = min(start + BATCH, TOUCHED)
        numbers = torch.cat([torch.arange(start, stop), torch.randint(stop, (BATCH // 10,))])
        look_up(tables, numbers, mapped).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    expected, state = digests(tables, mapped), optimizer.state_dict()["state"][0]["sum"].numpy().sum(dtype=float)
    print(f"training: {peak / 1e9:.2f} GB of anonymous memory")
    holdall.distributed.save(folder / "checkpoint", tables, optimizer)
    assert 6e9 < sum(each.stat().st_size for each in folder.glob("checkpoint/*/*")) < 6.4e9
    del tables, optimizer

    assert digests(built(folder / "table", mapped)[0], mapped) == expected
    shutil.rmtree(folder / "table")
    holdall.distributed.load(folder / "checkpoint", *(loaded := built(folder / "other", mapped)))
    assert digests(loaded[0], mapped) == expected
    torch.testing.assert_close(loaded[1].state_dict()["state"][0]["sum"].numpy().sum(dtype=float), state)
    print(f"with saving and loading: {peak / 1e9:.2f} GB")
    assert peak < 1.5e9


@pytest.mark.long
@pytest.mark.parametrize("mapped", [False, True])
@needs_on_disk
def test_64_gb_train_in_little_memory_and_open_again(tmp_path, mapped):
    if shutil.disk_usage(tmp_path).free < 16e9:
        pytest.skip("it takes 16 GB of disk")
    try:
        command = [sys.executable, "-m", "tests.nn.on_demand.test_large", tmp_path, "mapped" * mapped]
        subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    finally:
        shutil.rmtree(tmp_path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), bool(sys.argv[2]))
