"""The simulated GPU finds the faults that the other tests rely on it to find."""

import pytest
import torch
import torch.nn.functional as F

from dytag_dist.store.transfers import SideStream, moved
from tests.support import simulated_streams
from tests.support.gpu import ON_GPU, short_config
from tests.support.runs import train
from tests.support.simulated_gpu import CUDA, simulated_gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ids: ids + torch.arange(3),
        lambda ids: torch.cat([ids.flip(0), torch.arange(3)]),
        lambda ids: torch.arange(3)[ids],
        lambda ids: ids.index_select(0, torch.arange(3)),
        lambda ids: torch.searchsorted(ids, torch.tensor(1)),
        lambda ids: ids[1:].numpy(),
        lambda ids: ids @ ids,
    ],
)
def test_it_refuses_what_cuda_refuses(mistake):
    mistake(torch.arange(3))
    with simulated_gpu(), pytest.raises((RuntimeError, TypeError)):
        mistake(torch.arange(3, device=CUDA))


@pytest.mark.parametrize(
    "wait",
    [
        lambda ids: int(ids[0]),
        lambda ids: bool(ids.any()),
        lambda ids: ids.tolist(),
        lambda ids: ids.cpu(),
        lambda ids: ids.unique(),
        lambda ids: ids.nonzero(),
        lambda ids: ids[ids > 0],
        lambda ids: ids[[0, 2]],
        lambda ids: ids[torch.arange(2)],
        lambda ids: ids.repeat_interleave(ids),
        lambda ids: torch.tensor([1], device=CUDA),
        lambda ids: torch.arange(3).to(CUDA, non_blocking=True),
    ],
)
def test_it_notes_each_kind_of_wait(wait):
    with simulated_gpu() as gpu:
        with gpu.without_waits():
            ids = moved(torch.arange(3), CUDA)
            ids = ids[ids] * torch.tensor(1)
        wait(ids)
        assert gpu.waits


def test_it_follows_the_autocast_lists_of_cuda_and_not_those_of_the_cpu():
    with simulated_gpu(), torch.autocast("cuda", torch.bfloat16):
        product = F.linear(*torch.ones(2, 3, 3, device=CUDA))
        assert (product.dtype, product.softmax(1).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("read", "stalls"),
    [
        (lambda rows, index: rows.index_select(0, index), True),
        (lambda rows, index: rows.gather(0, index[:, None].expand(-1, 2)), True),
        (lambda rows, index: rows[index], False),
        (lambda rows, index: F.embedding(index, rows), False),
        (lambda rows, index: F.embedding_bag(index[:, None], rows, mode="sum"), False),
    ],
)
def test_it_notes_each_gradient_that_is_summed_in_bf16_and_rounds_as_atomics_do(read, stalls):
    with simulated_gpu() as gpu:
        rows = torch.ones(3, 2, dtype=torch.bfloat16, device=CUDA).requires_grad_()
        read(rows, (torch.arange(1003, device=CUDA) < 3).long()).sum().backward()
        assert gpu.bf16_sums
        assert not stalls or rows.grad[:, 0].tolist() == [256, 3, 0]


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (SideStream, "__enter__", "races"),
        (SideStream, "take", "races"),
        (torch.Tensor, "record_stream", "may be reused"),
    ],
)
def test_it_finds_each_missing_order_between_streams(owner, name, fault, small_dataset, tmp_path):
    without = {"__enter__": lambda self: self, "take": lambda self, made: made[0]}.get(name, lambda *_: None)
    with pytest.raises(AssertionError, match=fault), simulated_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, without)
        train(short_config(small_dataset, tmp_path, "jodie", ON_GPU | {"eval.enabled": False}))
    simulated_streams.faults.clear()
