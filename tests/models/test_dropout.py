import pytest
import torch
import torch.nn.functional as F

from dytag_dist.models.layers.basic import Dropout, two_layers


@pytest.mark.parametrize("rate", [1e-30, 0.01, 0.1, 0.9])
def test_every_place_is_dropped_alike_and_on_its_own(rate):
    torch.manual_seed(0)
    outputs = torch.stack([Dropout(rate)(torch.ones(5, 4).T).flatten() for _ in range(4000)])
    dropped, allowed = (outputs == 0).double(), 5 * (rate * (1 - rate) / len(outputs)) ** 0.5
    assert (dropped.mean(0) - rate).abs().max() <= allowed
    assert (dropped.T.cov().fill_diagonal_(0)).abs().max() <= allowed
    torch.testing.assert_close(outputs.max(), torch.tensor(1 / (1 - rate)))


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
