import pytest
import torch
from torch.autograd import gradcheck

from dytag_dist.models.layers.products import Dots, Mixture, SumOfRows


def random(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    ).requires_grad_()


@pytest.mark.parametrize("addends", [1, 2])
def test_a_sum_of_rows_and_its_gradient(addends):
    rows, index = random(6, 3), torch.tensor([[4, 0], [4, 4], [1, 0], [0, 4]])[:, :addends]
    torch.testing.assert_close(SumOfRows.apply(rows, index), rows[index].sum(1))
    assert gradcheck(SumOfRows.apply, (rows, index))


def test_a_gradient_in_bf16_does_not_stall():
    rows = torch.zeros(2, 8, dtype=torch.bfloat16, requires_grad=True)
    SumOfRows.apply(rows, torch.ones(4096, 1, dtype=torch.int64)).sum().backward()
    assert rows.grad[:, 0].tolist() == [0, 4096]


def test_products_and_their_gradients():
    queries, weights, slots = random(3, 2, 5), random(3, 2, 4), random(3, 4, 5)
    torch.testing.assert_close(Dots.apply(queries, slots), queries @ slots.mT)
    torch.testing.assert_close(Mixture.apply(weights, slots), weights @ slots)
    assert gradcheck(Dots.apply, (queries, slots))
    assert gradcheck(Mixture.apply, (weights, slots))
