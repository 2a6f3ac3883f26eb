import pytest
import torch
import torch.nn.functional as F

from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.models.layers.basic import two_layers
from dytag_dist.models.layers.dropout import Dropout


@pytest.mark.parametrize("rate", [1e-30, 0.01, 0.1, 0.9])
def test_every_place_is_dropped_alike_and_on_its_own(rate):
    torch.manual_seed(0)
    outputs = torch.stack([Dropout(rate)(torch.ones(5, 4).T).flatten() for _ in range(4000)])
    dropped, allowed = (outputs == 0).double(), 5 * (rate * (1 - rate) / len(outputs)) ** 0.5
    assert (dropped.mean(0) - rate).abs().max() <= allowed
    assert (dropped.T.cov().fill_diagonal_(0)).abs().max() <= allowed
    torch.testing.assert_close(outputs.max(), torch.tensor(1 / (1 - rate)))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_keyed_places_are_dropped_alike_and_on_their_own(rate):
    torch.manual_seed(0)
    keys = keyed_integers(torch.arange(3))
    outputs = torch.stack([Dropout(rate)(torch.ones(3, 2, 2), keys).flatten() for _ in range(2000)])
    dropped, allowed = (outputs == 0).double(), 5 * (rate * (1 - rate) / len(outputs)) ** 0.5
    assert (dropped.mean(0) - rate).abs().max() <= allowed
    assert (dropped.T.cov().fill_diagonal_(0)).abs().max() <= allowed
    torch.testing.assert_close(outputs.max(), torch.tensor(1 / (1 - rate)))


@pytest.mark.parametrize("width", [50, 40_000])
def test_a_keyed_row_is_masked_alike_in_any_batch(width):
    def masked(rows, seed):
        torch.manual_seed(seed)
        return Dropout(0.5)(torch.ones(len(rows), width), keyed_integers(torch.tensor(rows)))

    assert torch.equal(masked([7, 3], 0), masked([1, 3, 5, 7], 0)[[3, 1]])
    assert not torch.equal(*masked([7, 3], 0))
    assert not torch.equal(masked([7], 0), masked([7], 1))


@pytest.mark.parametrize("shape", [(0, 6), (40, 6), (3, 9, 6)])
def test_two_layers_equal_the_plain_form_with_the_same_mask(shape):
    network, inputs = two_layers(6, 50, 4, dropout=0.3), torch.randn(shape, requires_grad=True)
    first, *_, last = network
    torch.manual_seed(0)
    found = network(inputs)
    torch.manual_seed(0)
    expected = F.linear(Dropout(0.3)(F.gelu(first(inputs))), last.weight, last.bias)
    torch.testing.assert_close(found, expected)
    leaves = [inputs, *network.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), leaves) for each in (found, expected))
    )
    torch.testing.assert_close(
        network.eval()(inputs), F.linear(F.gelu(first(inputs)), last.weight, last.bias)
    )
