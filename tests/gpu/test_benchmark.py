"""The GPU benchmark's own steps, at a tiny size."""

import pytest

from benchmarks import gpu as benchmark
from tests.support.gpu import ON_GPU, short_config


def test_overlapping_kernels_count_once():
    assert benchmark.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.parametrize("model", ["moment", "tgn"])
def test_every_figure_is_measured(model, kind, on_gpu, small_dataset, tmp_path, monkeypatch):
    if model == "tgn":
        pytest.importorskip("torch_geometric")
    for name in ("WARM_UP_STEPS", "TIMED_STEPS", "PROFILED_STEPS"):
        monkeypatch.setattr(benchmark, name, 1)
    config = short_config(small_dataset, tmp_path, model, ON_GPU | {"train.start_fraction": 0.2})
    with on_gpu():
        busy, *rates = benchmark.one_gpu(model, config)
    assert (busy.ours > 0) == (kind == "real")
    assert len(rates) == 3
    assert all(row.ours > 0 for row in rates) and all(row.theirs > 0 for row in rates[1:])
