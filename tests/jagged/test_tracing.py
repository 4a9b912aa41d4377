"""Jagged tensors as pytrees, and under torch.compile and torch.export."""

import io

import pytest
import torch
from torch.utils import _pytree as pytree

from holdall import HoldallError, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from tests.cases import assert_same, in_part, jagged


def batch_of(samples):
    rows = {key: [[*range((n + shift) % 4)] for n in range(samples)] for shift, key in enumerate("ab")}
    plain = jagged(**rows)
    return KeyedJaggedTensor(plain.keys(), plain.values(), torch.arange(len(plain.values())) / 2, plain.lengths())


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_tree_map_keeps_all_but_the_tensors():
    inverse = ["a", "b"], torch.tensor([[0, 1], [0, 0]])
    batch = KeyedJaggedTensor(
        ["a", "b"], torch.arange(3), None, torch.tensor([1, 0, 2]), None, None, [[2], [1]], inverse_indices=inverse
    )
    tree = [batch, batch["a"], KeyedTensor(["x", "y"], [1, 2], torch.ones(3, 2), key_dim=0)]
    twin, rows, keyed = pytree.tree_map(torch.Tensor.int, tree)
    assert (twin.keys(), twin.stride_per_key(), twin.inverse_indices()[0]) == (["a", "b"], [2, 1], ["a", "b"])
    assert twin.inverse_indices()[1].dtype == rows.values().dtype == keyed.values().dtype == torch.int32
    assert keyed["y"].shape == (2, 2)


def test_reading_a_batch_does_not_change_its_structure():
    batch = batch_of(3)
    before = pytree.tree_structure(batch)
    batch.offsets(), batch.to_dict()
    assert pytree.tree_structure(batch) == before == pytree.tree_structure(batch_of(5))
    assert pytree.treespec_loads(pytree.treespec_dumps(before)) == before


def keyed_of(batch):
    return KeyedTensor.from_tensor_list(["x", "y"], [batch.weights()[:, None], batch.weights()[:, None] * 2])


METHODS = {
    "offsets": lambda batch: batch.offsets() + batch.stride(),
    "to": lambda batch: batch.to("cpu"),
    "key": lambda batch: batch["b"],
    "to_dict": lambda batch: batch.to_dict(),
    "split": lambda batch: batch.split([1, 1]),
    "permute": lambda batch: batch.permute([1, 0, 1]),
    "select": lambda batch: batch.select([2, 0, 2]),
    "select rows": lambda batch: batch["a"].select(torch.tensor([2, 1])),
    "concat": lambda batch: KeyedJaggedTensor.concat([batch, batch]),
    "from_jt_dict": lambda batch: KeyedJaggedTensor.from_jt_dict(batch.to_dict()),
    "from_lengths_sync": lambda batch: KeyedJaggedTensor.from_lengths_sync(["c"], batch.values(), batch.lengths()),
    "to_dense": lambda batch: batch["a"].to_dense(),
    "padded": lambda batch: batch["b"].to_padded_dense_weights(2),
    "padded to the longest": lambda batch: batch["b"].to_padded_dense_weights(),
    "from padded": lambda batch: JaggedTensor.from_dense_lengths(
        batch["b"].to_padded_dense_weights(4), batch["b"].lengths()
    ),
    "regroup": lambda batch: KeyedTensor.regroup_as_dict([keyed_of(batch)], [["y", "x"]], ["z"]),
    "keyed": lambda batch: keyed_of(batch)["y"],
}


@pytest.mark.parametrize("method", in_part(METHODS, 7))
def test_compiled_methods_and_their_gradients(method):
    def outcome(function, samples):
        batch = batch_of(samples)
        batch.weights().requires_grad_()
        leaves, structure = pytree.tree_flatten(function(batch))
        if losses := [leaf.square().sum() for leaf in leaves if leaf.requires_grad]:
            sum(losses).backward()
        return [leaves, batch.weights().grad], structure

    function = compiled(METHODS[method])
    for samples in (3, 6):  # the second has dynamic sizes
        (actual, structure), (expected, expected_structure) = (
            outcome(each, samples) for each in (function, METHODS[method])
        )
        assert structure == expected_structure
        assert_same(actual, expected)


def test_compiled_code_checks_its_input():
    with pytest.raises(HoldallError, match="negative length"):
        compiled(lambda rows: rows.to_padded_dense(2))(JaggedTensor(torch.ones(2), lengths=torch.tensor([3, -1])))
    with pytest.raises(HoldallError, match="cannot select row -1 of 3"):
        compiled(lambda batch, rows: batch.select(rows))(batch_of(3), torch.tensor([-1]))


class Pad(torch.nn.Module):
    def forward(self, batch):
        padded = [batch[key].to_padded_dense_weights(2) for key in "ba"]
        return KeyedTensor.from_tensor_list(["b", "a"], padded), batch.permute([1])


def test_exported_at_one_batch_size_saved_and_run_at_another():
    example, shapes = batch_of(10), torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(example):
        shapes[leaf] = (torch.export.Dim.DYNAMIC,)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Pad(), (example,), dynamic_shapes=shapes), file)
    file.seek(0)
    program = torch.export.load(file).module()
    actual, expected = program(batch_of(100)), Pad()(batch_of(100))
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    assert_same(pytree.tree_leaves(actual), pytree.tree_leaves(expected))
    with pytest.raises(ValueError, match="tree spec"):
        program(batch_of(10).permute([1, 0]))


def test_torch_load_needs_no_trust():
    file = io.BytesIO()
    torch.save(batch_of(3), file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True)["b"].weights(), batch_of(3)["b"].weights())
