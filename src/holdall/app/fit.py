"""The training recipe: Adagrad, a running average of the weights, early stopping, then calibration."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from holdall.app.crew import ALONE, Crew, Share
from holdall.app.metrics import Labels, Logits, log_loss
from holdall.app.network import Architecture, Network
from holdall.app.saved import scoring_batches
from holdall.data import Progress, TrainingData
from holdall.errors import HoldallError
from holdall.optim import RowWiseAdagrad

ARCHITECTURE = Architecture(embedding_dim=32, dense_layers=[64, 32], over_layers=[64, 1])

# Adagrad's first step on a row is a full one however little it has seen. Starting the accumulator above zero
# keeps a rare id near its first value until the evidence adds up, which is most of the guard against overfitting.
TABLE_SETTINGS = {"lr": 0.1, "initial_accumulator_value": 1e-5, "weight_decay": 1e-4}
DENSE_SETTINGS = {"lr": 0.05, "initial_accumulator_value": 1e-4}
BATCH_ROWS = 512  # those settings suit gradients averaged over this many rows

CHECK_STEPS = (20, 1_000)  # held-out rows are scored twice an epoch, but never more or less often than this
AVERAGING = 0.4  # the newest weights' share at each check; less smooths more and lags more
PATIENCE = 5  # checks without a gain before stopping
GAIN = 2e-4  # the least fall in held-out loss, as a share of it, that is worth training on for
MAX_EPOCHS = 50  # a small file gets more, up to MIN_STEPS
MIN_STEPS = 1_000
SLOPE_PRIOR = 2.0  # how hard calibration holds the slope at 1; it matters only where few rows are held out


def fit(
    data: TrainingData | None, *, seed: int, progress: Progress, device: str = "cpu", crew: Crew = ALONE
) -> tuple[Network | None, float]:
    """The best network, on the CPU, and the epoch that it is from. Only the leader has the data and the network."""
    share = crew.deal(data)
    rows, held = np.flatnonzero(~share.held_out), np.flatnonzero(share.held_out)
    held_batches = [share.examples.take(crew.mine(some)) for some in scoring_batches(held, share.encoding)]
    held_labels = crew.gather(held, share.labels[crew.mine(held)])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Network(share.encoding, ARCHITECTURE, _capacities(share, crew.size), crew.builds_on)
        network = crew.place(network, device, share, BATCH_ROWS)
    # After this one pass the maps stand still, so a row means the same id in the network, its average and snapshots.
    for number, some in enumerate(batches := scoring_batches(rows, share.encoding)):
        network.admit(share.examples.take(crew.mine(some)))
        progress("Giving rows to ids", number / len(batches))
    network.rescale(1.0, share.base_logit)
    averaged = copy.deepcopy(network)
    optimizer = _optimizer(network)

    epoch_steps = math.ceil(len(rows) / BATCH_ROWS)
    check_steps = int(np.clip(epoch_steps // 2, *CHECK_STEPS))
    best_loss, best_step, stale = math.inf, 0, 0
    for step, batch in enumerate(_batches(rows, epoch_steps, np.random.default_rng(seed)), 1):
        own = crew.mine(batch)
        targets = network.tensor(share.labels[own]).float()
        own_loss = F.binary_cross_entropy_with_logits(network(share.examples.take(own)), targets)
        # The crew averages its gradients, which gives the whole batch's. The NaN of no rows reaches no weight.
        (own_loss * (len(own) * crew.size / len(batch))).backward()
        optimizer.step()
        optimizer.zero_grad()
        epoch, within = divmod(step, epoch_steps)
        progress(f"Epoch {epoch + 1}" + (f", log loss {best_loss:.4f}" if best_step else ""), within / epoch_steps)
        if step % check_steps:
            continue

        _blend(averaged, network, AVERAGING if best_step else 1.0)
        logits = crew.gather(held, np.concatenate([*map(averaged.logits, held_batches)]))
        loss = crew.agree(log_loss(logits, held_labels))  # machines may round it differently, yet must stop together
        if not math.isfinite(loss):
            raise HoldallError(f"training diverged at step {step}, and nothing was saved; try another --seed")
        stale = 0 if loss < best_loss * (1 - GAIN) else stale + 1
        if loss < best_loss:
            best_loss, best_step, best_logits, best_weights = loss, step, logits, averaged.snapshot()
        # Every row gets its turn, however flat the start of a large file is.
        if (stale >= PATIENCE and epoch >= 1) or (epoch >= MAX_EPOCHS and step >= MIN_STEPS):
            break

    averaged.restore(best_weights)
    averaged.rescale(*calibration(best_logits, held_labels))
    return crew.collect(averaged), best_step / epoch_steps


def calibration(logits: Logits, labels: Labels) -> tuple[float, float]:
    """The slope and shift that make these logits the likeliest (Platt scaling). The slope is positive."""
    centre = float(logits.mean())
    centred, targets = torch.tensor(logits).double() - centre, torch.tensor(labels).double()
    log_slope, shift = (torch.zeros((), dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.LBFGS([log_slope, shift], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(log_slope.exp() * centred + centre + shift, targets, reduction="sum")
        loss = loss + SLOPE_PRIOR * log_slope**2 + shift**2
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    slope = math.exp(log_slope.item())
    return slope, (1 - slope) * centre + shift.item()


def _capacities(share: Share, ranks: int) -> dict[str, int]:
    """Rare ids count, since a map remembers as many of them as it has rows. A rank's part has 8 sigma to spare."""
    return {table: count + count // 4 + 64 * ranks for table, count in share.distinct.items()}


def _optimizer(network: Network) -> RowWiseAdagrad:
    named = list(network.model.named_parameters())
    tables = [parameter for name, parameter in named if name.startswith("sparse_arch.")]
    dense = [parameter for name, parameter in named if not name.startswith("sparse_arch.")]
    return RowWiseAdagrad([{"params": tables, **TABLE_SETTINGS}, {"params": dense, **DENSE_SETTINGS}])


def _batches(rows: NDArray[np.int64], epoch_steps: int, random: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    """Shuffled epochs without end. Batches are of even size, so that none is a noisy stub."""
    while True:
        yield from np.array_split(random.permutation(rows), epoch_steps)


def _blend(averaged: Network, network: Network, share: float) -> None:
    for old, new in zip(averaged.weights().values(), network.weights().values(), strict=True):
        old.lerp_(new, share)
