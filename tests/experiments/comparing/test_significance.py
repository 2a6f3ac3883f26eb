from itertools import product

import numpy as np
import pytest

from dytag_dist.experiments.comparing.results import Row
from dytag_dist.experiments.comparing.significance import verdicts
from tests.support.comparisons import made_up


def one_verdict(figures):
    (verdict,) = verdicts(made_up(figures))
    return verdict


@pytest.mark.parametrize("seed", range(3))
def test_p_is_the_share_of_sign_flips_that_are_as_extreme(seed):
    a, b = np.random.default_rng(seed).random((2, 2, 4))
    verdict = one_verdict({"a": dict(zip("xy", a, strict=True)), "b": dict(zip("xy", b, strict=True))})
    differences = (b - a).ravel()
    ranks = abs(differences).argsort().argsort() + 1
    flips = np.array(list(product([-1, 1], repeat=8)))
    assert verdict.p == pytest.approx(np.mean(abs(flips @ ranks) >= abs(np.sign(differences) @ ranks)))
    assert (verdict.wins, verdict.difference) == ((differences > 0).sum(), pytest.approx(differences.mean()))


def test_five_seeds_are_called_too_few_and_six_suffice():
    five, six = ({"a": {"x": [0.9] * n}, "b": {"x": np.linspace(0.1, 0.2, n)}} for n in (5, 6))
    assert (one_verdict(five).p, one_verdict(five).conclusion) == (0.0625, "too few pairs")
    assert (one_verdict(six).p, one_verdict(six).conclusion) == (0.03125, "worse")


def test_seeds_that_change_nothing_count_once():
    verdict = one_verdict({"a": {"x": [0.5] * 10}, "b": {"x": [0.6] * 10}})
    assert (verdict.wins, verdict.p, verdict.conclusion) == (1, 1.0, "too few pairs")


def test_a_missing_run_takes_only_its_own_pair_and_equal_rows_tie():
    verdict = one_verdict({"a": {"x": [0.1, None, 0.5, 0.7]}, "b": {"x": [0.2, 0.0, None, 0.7]}})
    assert (verdict.wins, verdict.ties, verdict.losses) == (1, 1, 0)


def test_holm_scales_by_the_tests_that_remain():
    steps = np.arange(1, 9) / 100
    rows = {
        "a": 0 * steps,
        "b": steps,
        "c": steps * [-1, *[1] * 7],
        "d": steps * [1, -1, -1, 1, 1, -1, -1, 1],
    }
    b, c, d = verdicts(made_up({name: {"x": 0.5 + values} for name, values in rows.items()}))
    assert [b.adjusted_p, c.adjusted_p, d.adjusted_p] == pytest.approx([3 * 2 / 256, 2 * 4 / 256, 1])
    assert [b.conclusion, c.conclusion, d.conclusion] == ["better", "better", "no clear difference"]


def test_six_datasets_also_pair_their_means():
    figures = {
        "a": {str(n): [0.5, 0.6] for n in range(6)},
        "b": {str(n): [0.4, 0.8 + n / 99] for n in range(6)},
    }
    runs, datasets = verdicts(made_up(figures))
    assert (runs.unit, runs.wins, runs.losses) == ("runs", 6, 6)
    assert (datasets.unit, datasets.wins, datasets.conclusion) == ("datasets", 6, "better")


def test_rows_that_measure_something_else_are_not_tested():
    results = made_up({name: {"x": [0.5]} for name in ("a", "published", "leaky", "b")})
    results.cells[1].conditions["protocol"] = "published"
    results.cells[2].waived = ["batch-independent"]
    assert [verdict.row.variant for verdict in verdicts(results)] == ["b"]


def test_a_sweep_is_tested_point_by_point():
    figures = {("a", 1): 0.1, ("a", 2): 0.9, ("b", 1): 0.2, ("b", 2): 0.6}
    results = made_up({Row(name, "k", value): {"x": [figure]} for (name, value), figure in figures.items()})
    assert [verdict.difference for verdict in verdicts(results)] == pytest.approx([0.1, -0.3])
