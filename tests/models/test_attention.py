import pytest
import torch

from dytag_dist.models.layers.attention import QueryAttention
from dytag_dist.store.features import Rows


@pytest.mark.parametrize("distinct", [1, 4, 90])
def test_distinct_rows_give_what_their_slots_give(distinct):
    torch.manual_seed(0)
    attention, mask = QueryAttention(5, 23, 6, heads=2, dropout=0), torch.rand(30, 7) < 0.3
    rows = Rows(torch.randint(distinct, mask.shape), torch.randn(distinct, 20))
    query, dense = torch.randn(30, 5), torch.randn(30, 7, 3)

    def results(context):
        output, weights = attention(query, context, mask)
        return output, weights, torch.autograd.grad(output.square().sum(), list(attention.parameters()))

    joined = torch.cat([rows.values[rows.index], dense], dim=2)
    torch.testing.assert_close(results([rows, dense]), results([joined]))
