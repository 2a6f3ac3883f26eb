"""Each test here runs on a simulated GPU, and again on a real one where there is one."""

from contextlib import contextmanager

import pytest
import torch

from tests.support.simulated_gpu import simulated_gpu

needs_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


class RealGpu:
    bf16_sums = frozenset()  # only the simulation sees them

    @contextmanager
    def without_waits(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def real_gpu():
    yield RealGpu()
    torch.cuda.synchronize()  # so that a kernel's failed assertion shows in its own test


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_a_gpu)])
def kind(request):
    return request.param


@pytest.fixture
def on_gpu(kind):
    """A context manager. What runs outside it is the CPU's reference."""
    return simulated_gpu if kind == "simulated" else real_gpu
