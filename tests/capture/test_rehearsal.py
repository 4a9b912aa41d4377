"""What tracing alone would get wrong, or do to the user's model."""

import pytest
import torch
from torch import nn

import holdall
from tests.capture.checks import assert_matches


class Caching(nn.Module):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones(4).cumsum(0)
        return x * self.mask


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return x + self.total


@pytest.mark.filterwarnings("ignore:.*register_buffer")
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_cache_is_left_as_it_was(wrap):
    model = Caching()
    compiled = holdall.compile(wrap(model), torch.ones(3, 4))
    assert model.mask is None
    assert_matches(compiled, model, torch.randn(5, 4))


@pytest.mark.parametrize("model", [Counting(), lambda x: x * 2 if isinstance(x.size(0), int) else x])
def test_a_difference_on_the_example_is_reported(model):
    with pytest.warns(UserWarning, match="differs from the original: result 0 has"):
        holdall.compile(model, torch.ones(2, 4))


def test_a_missing_id_in_a_column_of_floats_reads_no_row():
    table = nn.Embedding(5, 2)
    compiled = holdall.compile(lambda x: table(x[:, 0].long()), torch.ones(2, 3))
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.full((1, 3), torch.nan))


def test_a_model_that_was_built_for_inference():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
        assert_matches(holdall.compile(model, torch.ones(2, 4)), model, torch.randn(5, 4))


def test_a_batch_that_torch_would_squeeze_by_name_is_refused():
    with pytest.raises(ValueError, match="would squeeze that axis too"):
        holdall.compile(lambda x: x.squeeze(0) + 1, torch.ones(2, 4))(torch.ones(1, 4))
