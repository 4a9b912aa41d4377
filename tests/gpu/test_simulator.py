"""The simulator refuses what CUDA refuses. These run on a real GPU too, which checks that claim."""

import copy
import io

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def count(counter, seen):
    tl.store(seen, tl.atomic_add(counter, 1) + 1)


@pytest.fixture
def simulator(device, gpu):
    return gpu if device == "simulated" else pytest.skip("a real GPU leaves this to chance")


def zero(device="cpu"):
    return torch.zeros(1, dtype=torch.int64, device=device)


def test_modules_train_and_are_copied_and_saved(device):
    model = torch.nn.Linear(3, 2)
    assert model.weight is model.to(device).weight
    model(torch.ones(4, 3, device=device)).sum().backward()
    assert model.bias.grad.tolist() == [4, 4]
    torch.save(copy.deepcopy(model).state_dict(), file := io.BytesIO())
    for place in ("cpu", device):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)["weight"]
        assert (loaded.device.type, loaded.tolist()) == (place, model.weight.tolist())


def test_a_hooks_exception_leaves_the_backward_pass(device):
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


def test_only_scalars_and_indices_may_come_from_the_cpu(device):
    here, there = torch.arange(2, device=device), torch.arange(2)
    assert (here * there[1]).tolist() == here[there].tolist() == [0, 1]
    for mix in (torch.add, lambda a, b: torch.cat([a, b]), lambda a, b: a.index_select(0, b), lambda a, b: b[a]):
        with pytest.raises(RuntimeError, match="same device"):
            mix(here, there)
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()


def test_a_number_may_stand_for_a_tensor(device):
    x = torch.arange(4, dtype=torch.int32, device=device)
    result = (x % 3 ^ 1).remainder_(3)
    assert (result.tolist(), result.dtype) == ([1, 0, 0, 1], torch.int32)


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "tensor": lambda x: torch.tensor([1], device=x.device),
    "blocking copy": lambda x: zero().pin_memory().to(x.device),
    "cpu index": lambda x: x[[0, 1]],
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "equal": lambda x: x.equal(x + 1),
}


@pytest.mark.parametrize("name", WAITS)
def test_what_makes_the_host_wait(device, no_waiting, name):
    x = torch.arange(3, device=device)
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)


def test_what_does_not(device, no_waiting):
    x, pinned = torch.arange(3, device=device), zero().pin_memory()
    with no_waiting():
        y = x.repeat_interleave(x, output_size=3).sort()[0].cumsum(0)[x] + pinned.to(device, non_blocking=True)
    assert y.tolist() == [1, 3, 5]


def test_a_graph_runs_when_it_is_replayed(device, gpu):
    counter, seen, graph = zero(device), zero(device), gpu.CUDAGraph()
    count[(1,)](counter, seen)
    with gpu.graph(graph):
        assert gpu.is_current_stream_capturing()
        count[(1,)](counter, seen)
        doubled = seen * 2
    assert counter.item() == 1
    for expected in (4, 6):
        graph.replay()
        assert doubled.item() == expected


def test_a_graph_may_not_wait_or_outlive_its_inputs(device, simulator):
    x, graph = zero(device), simulator.CUDAGraph()
    with simulator.graph(graph), pytest.raises(RuntimeError, match="capturing"):
        (x + 1).item()
    del x
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_a_kernels_write_to_pinned_memory_arrives_at_the_next_wait(device, simulator):
    counter, seen = zero(device), zero().pin_memory()
    count[(1,)](counter, seen)
    assert (seen.numpy()[0], simulator.launches[-1]) == (0, "count")
    simulator.synchronize()
    assert seen.numpy()[0] == 1


def test_a_kernel_takes_tensors_of_the_current_device_alone(device, simulator):
    other = zero(f"{device}:1")
    for tensor in (zero(), other):
        with pytest.raises(ValueError, match=f"with a tensor on {tensor.device}"):
            count[(1,)](zero(device), tensor)
    with simulator.device(other.device):
        count[(1,)](other, zero(device))
    assert other.item() == 1


def test_new_memory_holds_garbage_and_is_known_while_it_lives(device, simulator):
    fresh = torch.empty(5, device=device)
    address = fresh.data_ptr()
    assert simulator.allocations[address] == 20
    assert fresh.isnan().all()
    del fresh
    assert address not in simulator.allocations
