"""Small models of each kind that users compile, with batches of any size for them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import holdall
from tests.cases import config

ROWS, WIDTH, DENSE = 50, 8, 5
KEYS = ["user", "item", "tags"]


class Specimen(NamedTuple):
    build: Callable[[], nn.Module]
    draw: Callable[[int, int, torch.Generator], tuple]

    def model(self, seed=0):
        """In eval mode."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.build().eval()

    def batch(self, size, longest=3, seed=0):
        """The model's positional arguments, with bags of up to `longest` ids."""
        return self.draw(size, longest, torch.Generator().manual_seed(seed))


class TwoTower(nn.Module):
    """The cosine between a user's vector and an item's, in plain `torch.nn`."""

    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(ROWS, WIDTH), nn.Embedding(ROWS, WIDTH)
        self.history = nn.EmbeddingBag(ROWS, WIDTH, mode="mean")
        self.tags = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", padding_idx=0)
        self.user_tower, self.item_tower = self._tower(2 * WIDTH + DENSE), self._tower(2 * WIDTH)

    @staticmethod
    def _tower(inputs):
        norm = nn.BatchNorm1d(16)
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            nn.init.uniform_(tensor, 0.5, 1.5)
        return nn.Sequential(nn.Linear(inputs, 16), norm, nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, WIDTH))

    def forward(self, dense, user, history, history_offsets, item, tags):
        query = self.user_tower(torch.cat([dense, self.user(user), self.history(history, history_offsets)], dim=1))
        candidate = self.item_tower(torch.cat([self.item(item), self.tags(tags)], dim=1))
        return (nn.functional.normalize(query) * nn.functional.normalize(candidate)).sum(dim=1)


class AttentionPooling(nn.Module):
    """The candidate weighs the items of a padded history, as in DIN (Zhou et al., 2018). In plain `torch.nn`."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, WIDTH, padding_idx=0)
        self.attention = nn.Sequential(nn.Linear(4 * WIDTH, 16), nn.PReLU(), nn.Linear(16, 1))
        self.top = nn.Sequential(nn.Linear(2 * WIDTH + DENSE, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 1))

    def forward(self, dense, item, history):
        candidate, seen = self.items(item), self.items(history)
        query = candidate.unsqueeze(1).expand_as(seen)
        scores = self.attention(torch.cat([query, seen, query - seen, query * seen], dim=-1)).squeeze(-1)
        weights = scores.masked_fill(history == 0, -torch.inf).softmax(dim=-1)
        interest = torch.bmm(weights.unsqueeze(1), seen).squeeze(1)
        return torch.sigmoid(self.top(torch.cat([dense, candidate, interest], dim=1)))


def collection(**options):
    poolings = {"user": "SUM", "item": "SUM", "tags": "MEAN"}
    tables = [config(f"{key}_table", ROWS, WIDTH, feature_names=[key], pooling=poolings[key]) for key in KEYS]
    return holdall.EmbeddingBagCollection(tables, **options)


def _deepfm():
    model = holdall.models.DeepFM(collection(), DENSE, [16, WIDTH], [16, 1])
    for table in model.sparse_linear.parameters():  # they start at zero, which would hide a fault
        nn.init.uniform_(table, -1, 1)
    return model


def _ids(shape, generator, least=0):
    return torch.randint(least, ROWS, shape, generator=generator)


def _bags(count, longest, generator):
    lengths = torch.randint(longest + 1, (count,), generator=generator)
    return _ids((int(lengths.sum()),), generator), lengths


def _keyed_batch(size, longest, generator):
    ids, lengths = _bags(len(KEYS) * size, longest, generator)
    return torch.randn(size, DENSE, generator=generator), holdall.KeyedJaggedTensor(KEYS, ids, lengths=lengths)


def _two_tower_batch(size, longest, generator):
    history, lengths = _bags(size, longest, generator)
    dense, user, item = torch.randn(size, DENSE, generator=generator), *_ids((2, size), generator)
    return dense, user, history, lengths.cumsum(0) - lengths, item, _ids((size, max(longest, 1)), generator)


def _attention_batch(size, longest, generator):
    """Each history has at least one item, and zeros after its last."""
    lengths = torch.randint(1, longest + 2, (size, 1), generator=generator)
    history = _ids((size, longest + 1), generator, least=1) * (torch.arange(longest + 1) < lengths)
    return torch.randn(size, DENSE, generator=generator), _ids((size,), generator, least=1), history


ZOO = {
    "DLRM": Specimen(lambda: holdall.models.DLRM(collection(), DENSE, [16, WIDTH], [16, 1]), _keyed_batch),
    "DLRM_DCN": Specimen(
        lambda: holdall.models.DLRM_DCN(collection(), DENSE, [16, WIDTH], [16, 1], 2, 4), _keyed_batch
    ),
    "DeepFM": Specimen(_deepfm, _keyed_batch),
    "two-tower": Specimen(TwoTower, _two_tower_batch),
    "attention": Specimen(AttentionPooling, _attention_batch),
}
