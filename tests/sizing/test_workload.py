import re

import pytest

import dytag_dist as dytag
from dytag_dist.cli import main
from dytag_dist.config import parse_overrides
from dytag_dist.sizing.workload import too_little_work


@pytest.mark.parametrize(
    ("settings", "on_gpus"),
    [
        ({"train.batch_size": 1}, True),
        ({"cluster.workers": 2}, False),
        ({"cluster.workers": 8, "train.batch_size": 4096}, True),
        ({"cluster.workers": 8, "train.groups": 8}, True),
    ],
)
def test_workers_with_enough_to_do_get_no_advice(settings, on_gpus):
    assert too_little_work(dytag.make_config(settings), on_gpus) is None


@pytest.mark.parametrize(
    ("settings", "on_gpus", "each"),
    [
        ({"cluster.workers": 2}, True, 100),
        ({"cluster.workers": 8}, False, 25),
        ({"cluster.workers": 8, "train.groups": 2}, True, 50),
        ({"cluster.workers": 4, "train.batch_size": 4096, "model": {"name": "tgn", "window": 200}}, True, 50),
    ],
)
def test_either_way_that_the_advice_names_ends_it(settings, on_gpus, each):
    advice = too_little_work(dytag.make_config(settings), on_gpus)
    assert f"about {each} events a step" in advice
    for way in advice.partition("; ")[2].split(", or "):
        changes = parse_overrides(re.findall(r"\S+=\d+", way))
        assert too_little_work(dytag.make_config(settings, changes), on_gpus) is None


def test_a_plan_advises_by_its_device(small_dataset, capsys):
    command = ["plan", f"data.path={small_dataset}", "model.name=jodie", "cluster.workers=2"]
    for device, advises in (
        (["cluster.device=cpu"], False),
        (["cluster.device=cuda", "memory.device=8GiB"], True),
    ):
        assert main([*command, *device]) == 0
        assert ("set train.batch_size=1024" in capsys.readouterr().out) == advises
