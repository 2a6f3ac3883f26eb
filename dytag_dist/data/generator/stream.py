"""Who meets whom, and when.

Each topic is a community with a stream of its own. The streams are interleaved: node `k` and event `i`
have topics `k % topics` and `i % topics`, so a step back by a multiple of `topics` stays in the community.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dytag_dist.data.generator.profiles import Profile

TOPICS, STYLES = 8, 10
CHUNK_EVENTS = 1 << 14
STRAYING = 0.1  # the chance that a destination is drawn from any community
RECENCY = 0.3  # the chance that an end is that of a recent event
MEAN_LAG, MAX_LAG = 5, 50  # how recent, in timestamps
POPULARITY_SPREAD = 1.3  # the deviation of log popularity
LABEL_NOISE = 0.25


@dataclass(frozen=True)
class Events:
    src: np.ndarray
    dst: np.ndarray
    time: np.ndarray
    label: np.ndarray
    topic: np.ndarray


class Population:
    """A node set. Its nodes arrive in cohorts of one per topic, early on faster than later."""

    def __init__(self, size: int, topics: int, events: int, rng: np.random.Generator) -> None:
        self.size, self.topics = size, topics
        cohort = np.arange(-(-size // topics))
        spare_rounds = events // topics - len(cohort)
        self._arrival = cohort + (spare_rounds * (cohort / len(cohort)) ** 2).astype(np.int64)
        self.fame = rng.standard_normal(size)
        self.style = _skewed(STYLES, size, rng)
        weights = np.zeros(len(cohort) * topics)
        weights[:size] = np.exp(POPULARITY_SPREAD * self.fame)
        self._cumulative = np.concatenate([[0], weights.reshape(-1, topics).T.cumsum()])  # topic by topic

    def draw(self, event: np.ndarray, topic: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Nodes of these topics, by popularity among those that have arrived."""
        first = topic * len(self._arrival)
        low, high = self._cumulative[first], self._cumulative[first + self._cohort(event) + 1]
        cohort = np.searchsorted(self._cumulative, rng.uniform(low, high), side="right") - 1 - first
        return np.minimum(cohort * self.topics + topic, self.size - 1)

    def newcomer(self, event: np.ndarray) -> np.ndarray:
        """The node that arrives with each event, or -1. This gives every node an event."""
        cohort = self._cohort(event)
        node = cohort * self.topics + event % self.topics
        return np.where((self._arrival[cohort] == event // self.topics) & (node < self.size), node, -1)

    def _cohort(self, event: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._arrival, event // self.topics, side="right") - 1


class SyntheticStream:
    """Memory follows the number of nodes, not of events."""

    def __init__(self, profile: Profile, rng: np.random.Generator) -> None:
        self._profile, self._rng = profile, rng
        self.topics = min(TOPICS, min(profile.sides) // 2)
        self.sides = [Population(size, self.topics, profile.events, rng) for size in profile.sides]
        activity = np.linspace(1, 3, profile.timestamps) * rng.lognormal(0, 0.3, profile.timestamps)
        ties = 1 + rng.multinomial(profile.events - profile.timestamps, activity / activity.sum())
        self._timestamp_ends = ties.cumsum()
        self._rounds_per_timestamp = max(profile.events / profile.timestamps / self.topics, 1)
        self._recent = np.empty((2, 0), np.int64)

    def __iter__(self) -> Iterator[Events]:
        sources, destinations = self.sides[0], self.sides[-1]
        for start in range(0, self._profile.events, CHUNK_EVENTS):
            event = np.arange(start, min(start + CHUNK_EVENTS, self._profile.events))
            time = np.searchsorted(self._timestamp_ends, event, side="right")
            order = np.lexsort((self._rng.random(len(event)), time))  # hides the interleaving
            src, dst = self._ends(event)[:, order]
            offset = 0 if destinations is sources else sources.size
            yield Events(src, dst + offset, time, self._labels(dst), dst % self.topics)

    def _ends(self, event: np.ndarray) -> np.ndarray:
        """[2, events]: sources and destinations, each numbered within its node set."""
        rng, sources, destinations = self._rng, self.sides[0], self.sides[-1]
        topic = event % self.topics
        visited = np.where(
            rng.random(len(event)) < STRAYING, rng.integers(self.topics, size=len(event)), topic
        )
        ends = np.stack([sources.draw(event, topic, rng), destinations.draw(event, visited, rng)])
        newcomers = np.stack([sources.newcomer(event), destinations.newcomer(event)])
        if sources is destinations:
            newcomers[rng.integers(2, size=len(event)), np.arange(len(event))] = -1
        is_new = newcomers >= 0
        ends = self._echo(np.where(is_new, newcomers, ends), np.where(is_new, 0, self._lags(len(event))))
        if sources is destinations:  # no self-loops; the newcomer, if there is one, stays as the source
            loops = ends[0] == ends[1]
            ends[1, loops] += np.where(ends[0, loops] < self.topics, self.topics, -self.topics)
        kept = int(MAX_LAG * self._rounds_per_timestamp + 1) * self.topics
        self._recent = np.concatenate([self._recent, ends], axis=1)[:, -kept:]
        return ends

    def _lags(self, count: int) -> np.ndarray:
        """[2, events]: how many events back each end is copied from; 0 where it is not."""
        timestamps = np.minimum(self._rng.exponential(MEAN_LAG, (3, count)), MAX_LAG)
        lags = (timestamps * self._rounds_per_timestamp + 1).astype(np.int64) * self.topics
        single_ends = lags[:2] * (self._rng.random((2, count)) < RECENCY)
        return np.where(self._rng.random(count) < self._profile.repeats, lags[2], single_ends)

    def _echo(self, ends: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """Follow each chain of copies back to a drawn node, doubling the stride."""
        past = self._recent.shape[1]
        position = np.arange(past + ends.shape[1])
        parent = position - np.pad(lags, ((0, 0), (past, 0)))
        parent = np.where(parent < 0, position, parent)
        while not np.array_equal(parent, further := np.take_along_axis(parent, parent, axis=1)):
            parent = further
        return np.take_along_axis(np.concatenate([self._recent, ends], axis=1), parent[:, past:], axis=1)

    def _labels(self, dst: np.ndarray) -> np.ndarray:
        """Mostly the destination's own class, which its text and its earlier events both give away."""
        classes = self._profile.classes
        usual = (self.sides[-1].style[dst] + STYLES * (dst % self.topics)) % classes
        return np.where(
            self._rng.random(len(dst)) < LABEL_NOISE, _skewed(classes, len(dst), self._rng), usual
        )


def _skewed(choices: int, count: int, rng: np.random.Generator) -> np.ndarray:
    weights = 1 / np.arange(1, choices + 1)
    return rng.choice(choices, count, p=weights / weights.sum())
