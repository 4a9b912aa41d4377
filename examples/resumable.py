"""Train a sharded DLRM on made-up clicks, and go on from the last checkpoint on any number of ranks.

torchrun --nproc-per-node 2 examples/resumable.py checkpoint --steps 40
torchrun --nproc-per-node 3 examples/resumable.py checkpoint --steps 80
"""

import argparse
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import holdall

TABLES = {"user": 50_000, "item": 20_000, "topic": 30}  # rows
WIDTH, DENSE = 16, 4
BATCH = 256  # samples a step, over all the ranks


def build() -> torch.nn.Module:
    """On `meta`: no memory is taken until `shard` or `load` knows which part is this process's."""
    configs = [
        holdall.EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=WIDTH) for name, rows in TABLES.items()
    ]
    tables = holdall.EmbeddingBagCollection(configs, device="meta")
    return holdall.models.DLRM(tables, DENSE, [32, WIDTH], [32, 1], dense_device="meta")


def batch(step: int, rank: int, size: int) -> tuple[torch.Tensor, holdall.KeyedJaggedTensor, torch.Tensor]:
    """A sample follows from the step and its own number, so any number of ranks sees the same batch between them."""
    samples = [random.Random(step * BATCH + number) for number in range(rank, BATCH, size)]
    dense = torch.tensor([[each.gauss() for _ in range(DENSE)] for each in samples])
    bags = {name: [each.sample(range(rows), each.randint(1, 3)) for each in samples] for name, rows in TABLES.items()}
    clicked = dense[:, 0] + torch.tensor([bag[0] % 2 for bag in bags["topic"]]) > 1
    return dense, holdall.KeyedJaggedTensor.from_lists(bags), clicked.float()


def train(checkpoint: Path, steps: int, every: int, timeout: float) -> None:
    torch.manual_seed(0)
    model = build()
    plan = holdall.distributed.plan(model, overrides={"user": "row_wise"})
    holdall.distributed.shard(model, plan, timeout=timeout)
    optimizer = holdall.optim.RowWiseAdagrad(model.parameters(), lr=0.05, initial_accumulator_value=1e-3)
    done = holdall.distributed.load(checkpoint, model, optimizer)["step"] if checkpoint.exists() else 0
    rank, size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        print(f"{plan}\nstarting after step {done}", flush=True)

    ahead = batch(done + 1, rank, size)
    for step in range(done + 1, steps + 1):
        (dense, ids, clicked), ahead = ahead, batch(step + 1, rank, size)
        logits = model(dense, ids).squeeze(1)
        if step < steps:
            holdall.distributed.prefetch(model, ahead[1])  # the next ids travel during this backward pass
        # Gradients are averaged over the ranks, whose parts of the batch may be unequal.
        loss = F.binary_cross_entropy_with_logits(logits, clicked, reduction="sum") * size / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % every == 0 or step == steps:
            holdall.distributed.save(checkpoint, model, optimizer, extra={"step": step})
            if rank == 0:
                print(f"saved step {step}, with a loss of {loss.item():.4f} on rank 0", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a folder that every rank can reach")
    parser.add_argument("--steps", type=int, default=40, help="the step to stop after")
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a silent rank")
    try:
        train(**vars(parser.parse_args()))
    except (holdall.HoldallError, OSError) as error:
        sys.exit(f"error: {error}")
