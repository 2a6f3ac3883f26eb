"""Wilcoxon signed-rank tests of each row against the reference.

Only whole runs are paired. Batches or events of one run share its weights, so pairing those would make the
luck of one seed look like a finding.
"""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np

from dytag_dist.experiments.comparing.results import Results, Row

LEVEL = 0.05
FEWEST_DATASETS = 6  # fewer can never reach that level
_MOST_EXACT = 50
Unit = Literal["runs", "datasets"]


@dataclass(frozen=True)
class Verdict:
    row: Row
    metric: str
    unit: Unit  # of a pair: one seed on one dataset, or a dataset's mean
    wins: int
    ties: int
    losses: int
    difference: float  # the mean of the row's figure less the reference's
    ranks_higher: bool
    p: float
    adjusted_p: float = 1.0
    conclusion: str = ""


def pairs_needed(tests: int) -> int:
    """For the clearest outcome, in which one side wins every pair, to be significant among so many tests."""
    pairs = 1
    while tests * 2 / 2**pairs >= LEVEL:
        pairs += 1
    return pairs


def verdicts(results: Results) -> list[Verdict]:
    units: list[Unit] = ["runs", "datasets"] if len(results.datasets) >= FEWEST_DATASETS else ["runs"]
    rows = [row for row in results.rows if row.variant != results.reference and results.is_comparable(row)]
    found = []
    for metric in results.metrics:
        for unit in units:
            paired = {row: _differences(results, row, metric, unit) for row in rows}
            found += _corrected([_test(row, metric, unit, each) for row, each in paired.items() if each])
    return found


def _differences(results: Results, row: Row, metric: str, unit: Unit) -> list[float]:
    differences = []
    for dataset in results.datasets:
        own, other = (
            [cell.figure(metric) for cell in results.runs[each, dataset]]
            for each in (row, results.reference_of(row))
        )
        pairs = [(a, b) for a, b in zip(own, other, strict=True) if a is not None and b is not None]
        # If the seed changes neither figure, further seeds are copies of one observation.
        if pairs and (unit == "datasets" or len(set(pairs)) == 1):
            differences.append(fmean(a - b for a, b in pairs))
        else:
            differences += [a - b for a, b in pairs]
    return differences


def _test(row: Row, metric: str, unit: Unit, differences: list[float]) -> Verdict:
    from scipy import stats

    values = np.round(differences, 12)  # so that equal differences tie
    decided = values[values != 0]
    method = "exact" if len(decided) <= _MOST_EXACT else "asymptotic"  # "auto" is slow on ties
    p = float(stats.wilcoxon(decided, method=method).pvalue) if len(decided) > 1 else 1.0
    higher = bool(np.sign(decided) @ stats.rankdata(abs(decided)) > 0)
    wins, losses = int((values > 0).sum()), int((values < 0).sum())
    return Verdict(
        row, metric, unit, wins, len(values) - wins - losses, losses, fmean(differences), higher, p
    )


def _corrected(family: list[Verdict]) -> list[Verdict]:
    """Holm's correction."""
    adjusted, highest = {}, 0.0
    for place, verdict in enumerate(sorted(family, key=lambda verdict: verdict.p)):
        adjusted[verdict.row] = highest = min(1.0, max(highest, (len(family) - place) * verdict.p))
    return [
        replace(
            each, adjusted_p=adjusted[each.row], conclusion=_conclusion(each, adjusted[each.row], len(family))
        )
        for each in family
    ]


def _conclusion(verdict: Verdict, adjusted_p: float, tests: int) -> str:
    if adjusted_p < LEVEL:
        return "better" if verdict.ranks_higher else "worse"
    pairs = verdict.wins + verdict.ties + verdict.losses
    return "too few pairs" if pairs < pairs_needed(tests) else "no clear difference"
