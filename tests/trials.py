"""Random models with batches for them, and their answers in float64, by code that shares nothing with holdall."""

import random
from copy import deepcopy
from functools import cached_property
from itertools import combinations

import numpy as np
import torch

import holdall
from tests import reference
from tests.cases import OPTIMIZERS, QUANTIZED, Case, decoded, exactly

ARCHITECTURES = ["DLRM", "DLRM_DCN", "DeepFM"]
WIDTHS = [1, 3, 8, 17, 40]
SAMPLES = [7, 0, 1, 37]
DENSE_RATE = 0.05  # of SGD, on all but the tables


def loss_of(logits):
    return torch.nn.functional.softplus(logits).sum() / max(1, len(logits))


class Trial:
    """A model, its batches and its answers, all from a seed, so that another process can make the same."""

    def __init__(self, seed, device="cpu"):
        rng, self.device = random.Random(seed), device
        self.seed, self.kind, self.optimizer = seed, ARCHITECTURES[seed % 3], [*OPTIMIZERS][seed % len(OPTIMIZERS)]
        self.format = QUANTIZED[seed // 2 % len(QUANTIZED)] if seed % 2 else None
        self.case = case = Case.draw("cpu", seed, [width := rng.choice(WIDTHS)])
        sizes = (dense := rng.randint(1, 13)), [rng.choice(WIDTHS[2:]), width], [rng.choice(WIDTHS[2:]), 1]
        cross = (rng.randint(1, 2), rng.choice(WIDTHS)) if self.kind == "DLRM_DCN" else ()
        self._model = getattr(holdall.models, self.kind)(case.tables(), *sizes, *cross)
        for parameter in self._model.parameters():
            if not parameter.any():  # a bias or a table that starts at zero would hide a fault
                torch.nn.init.uniform_(parameter, -0.5, 0.5)

        self._keys, self.draws = rng.sample("abcde", 5), []
        for samples in SAMPLES:
            bags = {key: [self._bag(rng, key) for _ in range(samples)] for key in self._keys}
            count = sum(len(bag) for lists in bags.values() for bag in lists)
            self.draws.append((torch.randn(samples, dense), bags, torch.randn(count)))

    def _bag(self, rng, key):
        rows = min((each.num_embeddings for each in self.case.configs if key in each.feature_names), default=99)
        return [rng.randrange(rows) for _ in range(rng.choice([0, 1, 1, 2, 6]))]

    def trainable(self):
        return deepcopy(self._model).to(self.device)

    def served(self):
        """With quantized tables, for every other seed."""
        model = holdall.quantize(self._model, self.format) if self.format else deepcopy(self._model)
        return model.to(self.device).eval()

    def batches(self):
        for dense, bags, weights in self.draws:
            ids = holdall.KeyedJaggedTensor.from_lists(bags)
            ids = holdall.KeyedJaggedTensor(self._keys, ids.values(), weights, offsets=ids.offsets().long())
            yield dense.to(self.device), ids.to(self.device)

    @cached_property
    def compiled(self):
        return holdall.compile(self.served(), next(self.batches()))

    def flat_batches(self):
        """As the inputs of an exported model."""
        return [[np.asarray(x) for x in self.compiled._flatten(batch, {})] for batch in self.batches()]

    # The reference

    def logits(self, weights, dense, bags, sample_weights):
        def named(prefix):
            return [value for name, value in weights.items() if name.startswith(prefix)]

        def layers(prefix, x, last_is_linear=False):
            parts = named(prefix)
            for number in range(0, len(parts), 2):
                x = x @ parts[number].T + parts[number + 1]
                x = x if last_is_linear and number == len(parts) - 2 else x.clamp(min=0)
            return x

        bottom = layers("dense_arch", dense := dense.double())
        joined = torch.cat([bottom, self.case.expected(named("sparse_arch"), bags, sample_weights.double())], 1)
        dots = torch.stack([(a * b).sum(1) for a, b in combinations(joined.split(bottom.shape[1], 1), 2)], 1)
        if self.kind == "DLRM":
            return layers("over_arch", torch.cat([bottom, dots], 1), True)
        if self.kind == "DeepFM":
            of_ids = self.case.expected(named("sparse_linear"), bags, sample_weights.double()).sum(1, keepdim=True)
            linear = dense @ weights["dense_linear.weight"].T + of_ids
            return linear + dots.sum(1, keepdim=True) + layers("over_arch", joined, True)
        x, parts = joined, (named(f"inter_arch.crossnet.{name}") for name in ("W_kernels", "V_kernels", "bias"))
        for w, v, bias in zip(*parts, strict=True):
            x = joined * (x @ v.T @ w.T + bias) + x
        return layers("over_arch", x, True)

    def answers(self):
        model, weights = self.served().cpu(), {}
        for name, parameter in model.named_parameters():
            owner = model.get_submodule(name.rpartition(".")[0])
            weights[name] = decoded(owner) if hasattr(owner, "format") else parameter.detach().double()
        return [self.logits(weights, *draw) for draw in self.draws]

    def trained(self):
        """The weights after a step on each batch."""
        weights = {name: exactly(parameter) for name, parameter in self._model.named_parameters()}
        options = OPTIMIZERS[self.optimizer]
        tables = [name for name in weights if name.startswith("sparse_")]
        optimizers = {
            name: reference.Optimizer(self.optimizer, weights[name].detach().numpy(), **options) for name in tables
        }
        for draw in self.draws:
            gradients = torch.autograd.grad(
                loss_of(self.logits(weights, *draw)), [*weights.values()], materialize_grads=True
            )
            touched = dict(zip(tables, self.case.touched(draw[1]) * 2, strict=False))
            for name, gradient in zip([*weights], gradients, strict=True):
                if name in tables:
                    optimizers[name].step(gradient.numpy(), touched[name])
                    weights[name] = exactly(torch.from_numpy(optimizers[name].table))
                else:
                    weights[name] = exactly(weights[name] - DENSE_RATE * gradient)
        return {name: weight.detach() for name, weight in weights.items()}
