"""The points that a study may try, and which of them comes next."""

import math
import random
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from dytag_dist.config.tune import Dimension, TuneConfig

Point = dict[str, Any]

RANDOM_TRIALS = 6  # before TPE has enough to go by
_TRIES_FOR_A_NEW_POINT = 10
_MAX_LISTED = 100_000


class Space:
    def __init__(self, settings: TuneConfig, defaults: Point | None = None) -> None:
        self.settings = settings
        self.distributions = {key: _distribution(each) for key, each in settings.dimensions.items()}
        point = {key: (defaults or {}).get(key) for key in self.distributions}
        self.baseline = point if all(self._holds(*item) for item in point.items()) else None

    @property
    def size(self) -> float:
        """Infinite with a continuous range."""
        return math.prod(map(_count, self.distributions.values()))

    def values(self, key: str) -> Sequence[Any] | None:
        """None if there are too many to list."""
        distribution = self.distributions[key]
        if isinstance(distribution, CategoricalDistribution):
            return distribution.choices
        if (count := _count(distribution)) > _MAX_LISTED:
            return None
        return [
            min(round(distribution.low + n * distribution.step, 12), distribution.high)
            for n in range(int(count))
        ]

    def random_points(self, count: int) -> list[Point]:
        study = scratch_study(optuna.samplers.RandomSampler(seed=0))
        return [study.ask(self.distributions).params for _ in range(count)]

    def next_point(self, trials: list[FrozenTrial]) -> Point | None:
        """One that no trial has, if any is left. It depends only on the seed and on `trials`."""
        tried = {self._identity(trial.params) for trial in trials}
        if self.settings.sampler != "grid":
            if self.baseline and not trials:
                return self.baseline
            study = self._informed_study(trials)
            for _ in range(_TRIES_FOR_A_NEW_POINT):  # a repeat stays running, which steers TPE away from it
                point = study.ask(self.distributions).params
                if self._identity(point) not in tried:
                    return point
            if self.size > _MAX_LISTED:
                return point
        grid = list(product(*(self.values(key) or () for key in self.distributions)))
        random.Random(self.settings.seed).shuffle(grid)  # so that a part of it is a fair sample
        points = (dict(zip(self.distributions, values, strict=True)) for values in grid)
        return next((point for point in points if self._identity(point) not in tried), None)

    def _informed_study(self, trials: list[FrozenTrial]) -> optuna.Study:
        """A copy in memory, so that rejected points leave no trace."""
        seed = int(np.random.SeedSequence([self.settings.seed, len(trials)]).generate_state(1)[0])
        if self.settings.sampler == "random":
            return scratch_study(optuna.samplers.RandomSampler(seed=seed))
        study = scratch_study(optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS))
        for trial in trials:
            if trial.state == TrialState.FAIL:  # TPE ignores failures, and would keep returning to them
                trial = optuna.create_trial(
                    state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions
                )
            study.add_trial(trial)
        return study

    def _holds(self, key: str, value: Any) -> bool:
        if (listed := self.values(key)) is not None:
            return value in listed
        return (
            isinstance(value, int | float)
            and self.distributions[key].low <= value <= self.distributions[key].high
        )

    def _identity(self, point: Mapping[str, Any]) -> tuple[Any, ...]:
        values = map(point.get, self.distributions)
        return tuple(f"{value:.10g}" if isinstance(value, float) else value for value in values)


def _distribution(dimension: Dimension) -> Any:
    if isinstance(dimension, list):
        return CategoricalDistribution(dimension)
    low, high, step = dimension.low, dimension.high, dimension.step
    if isinstance(low, int) and isinstance(high, int) and not isinstance(step, float):
        return IntDistribution(low, high - (high - low) % (step or 1), dimension.log, step or 1)
    return FloatDistribution(low, high, dimension.log, step)


def _count(distribution: BaseDistribution) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    if distribution.step is None:
        return math.inf
    return round((distribution.high - distribution.low) / distribution.step) + 1


def scratch_study(sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study(sampler=sampler, direction="maximize")
