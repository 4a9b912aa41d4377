"""Seeded random programs, against the same in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from holdall.capture import compile
from tests.cases import in_part

# Each takes two tensors of [batch, m, n], a weight of [n, n] and an axis, and gives another such tensor.
# They are continuous and keep their scale, so float32 stays close to float64.
STEPS = [
    lambda a, b, w, axis: a - b,
    lambda a, b, w, axis: a * b.tanh(),
    lambda a, b, w, axis: a / (1 + b.abs()),
    lambda a, b, w, axis: a.maximum(b).clamp(-2, 2),
    lambda a, b, w, axis: F.linear(a, w, w[0]).relu(),
    lambda a, b, w, axis: F.gelu(a @ w) + b.mean(axis, keepdim=True),
    lambda a, b, w, axis: (a @ b.mT).softmax(axis) @ a,
    lambda a, b, w, axis: a - b.amax(axis, keepdim=True),
    lambda a, b, w, axis: a.cumsum(axis) / a.shape[axis],
    lambda a, b, w, axis: F.layer_norm(a, w.shape[:1], w[0], w[-1], eps=0.1),
    lambda a, b, w, axis: torch.cat([a, b], axis).narrow(axis, 1, a.shape[axis]),
    lambda a, b, w, axis: torch.stack([a, b], -1).flatten(2)[..., 1::2] + a.flip(axis),
    lambda a, b, w, axis: a.mT.reshape(a.shape),
    lambda a, b, w, axis: a.transpose(0, axis).sigmoid().transpose(0, axis) * b[:, :1],
    lambda a, b, w, axis: a[:, :, w[0].argsort()] + F.pad(b, (1, -1)),
    lambda a, b, w, axis: a.clone().mul_(b.sigmoid()).tril(),
]


@pytest.mark.parametrize("seed", in_part(range(6), 1))
def test_random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, n = rng.choice([1, 2, 5]), rng.choice([1, 3, 8, 19])
    steps = [
        (rng.choice(STEPS), rng.randrange(max(0, known - 3), known), rng.randrange(known), rng.choice([1, 2]))
        for known in range(2, 16)
    ]
    weight = torch.randn(n, n) / n**0.5

    def program(*values):
        for step, a, b, axis in steps:
            values += (step(values[a], values[b], weight.to(values[0].dtype), axis),)
        return values[-3:]

    compiled = compile(program, tuple(torch.randn(2, rng.randrange(4), m, n)))
    for batch in (0, 1, 33):
        inputs = torch.randn(2, batch, m, n)
        torch.testing.assert_close(
            compiled(*inputs), program(*inputs.double()), rtol=1e-4, atol=1e-4, check_dtype=False
        )
