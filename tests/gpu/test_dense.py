"""Parameters that are no tables, which a GPU steps together."""

import pytest
import torch

import holdall
from holdall.optim import dense
from tests.cases import OPTIMIZERS


def after_two_steps(device, name):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(3, 2), (), (0, 2), (5,), (50,), (4, 4), (7,)]]
    tensors += [torch.randn(2, 3).T, torch.randn(3).double(), torch.randn(3).bfloat16(), torch.randn(2).bfloat16()]
    parameters = [torch.nn.Parameter(each.to(device)) for each in tensors]
    parameters.append(torch.nn.Parameter(parameters[0].detach()))  # the same memory
    optimizer = getattr(holdall.optim, name)(parameters, **OPTIMIZERS[name], max_gradient=1.0)
    for idle in (3, None):  # which then is a step behind
        for number, parameter in enumerate(parameters):
            parameter.grad = None if number == idle else torch.randn(parameter.shape).to(parameter)
        optimizer.step()
    return [each.detach().cpu() for each in parameters]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_moves_as_on_the_cpu(device, name, monkeypatch):
    monkeypatch.setattr(dense, "MOST_JOINED", 20)
    torch.testing.assert_close(after_two_steps(device, name), after_two_steps("cpu", name))


def test_a_rule_is_worked_out_once_for_small_parameters(device, monkeypatch):
    roots, parameters = [], [torch.nn.Parameter(torch.ones(3, device=device)) for _ in range(8)]
    monkeypatch.setitem(dense.ON_TENSORS, "sqrt", lambda x: (roots.append(x.shape), x.sqrt())[1])
    sum(parameters).sum().backward()
    holdall.optim.Adam(parameters).step()
    assert roots == [(24,)]
