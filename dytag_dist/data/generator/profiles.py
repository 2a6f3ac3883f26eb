"""The shapes of the seven DTGB graphs."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dytag_dist.errors import ConfigError

MIN_SIDE = 4
MIN_TIMESTAMPS = 50  # fewer would leave little to split by time, and little history


@dataclass(frozen=True)
class Profile:
    """The four counts are the published ones. The rest is chosen to suit the kind of graph."""

    nodes: int
    events: int
    classes: int
    timestamps: int
    source_share: float | None  # of the nodes; None where any node can be either end
    repeats: float  # the chance that an event repeats a recent pair
    text_per: Literal["event", "subject", "class"]

    @property
    def sides(self) -> tuple[int, ...]:
        """The number of nodes in each node set, sources first."""
        if self.source_share is None:
            return (self.nodes,)
        sources = round(self.nodes * self.source_share)
        return sources, self.nodes - sources


PROFILES = {
    "enron": Profile(42_711, 797_907, 10, 1_006, None, 0.5, "subject"),
    "icews1819": Profile(31_796, 1_100_071, 266, 730, None, 0.5, "class"),
    "stack_elec": Profile(397_702, 1_262_225, 2, 5_224, 0.2, 0.15, "event"),
    "stack_ubuntu": Profile(674_248, 1_497_006, 2, 4_972, 0.25, 0.15, "event"),
    "googlemap_ct": Profile(111_168, 1_380_623, 5, 55_521, 0.75, 0.03, "event"),
    "amazon_movies": Profile(293_566, 3_217_324, 5, 7_287, 0.8, 0.03, "event"),
    "yelp": Profile(2_138_242, 6_990_189, 5, 6_036, 0.93, 0.03, "event"),
}


def scaled_profile(like: str, scale: float) -> Profile:
    """Nodes, events and timestamps scale together, which keeps the mean degree and the ties."""
    if like not in PROFILES:
        raise ConfigError(f"there is no graph called {like!r}; choose from {', '.join(PROFILES)}")
    full = PROFILES[like]
    smallest = math.ceil(MIN_SIDE / min(full.sides) * 1e6) / 1e6
    if not smallest <= scale < math.inf:
        raise ConfigError(f"the scale of {like} must be a number from {smallest:f} up, not {scale:g}")
    events = round(full.events * scale)
    timestamps = max(round(full.timestamps * scale), min(MIN_TIMESTAMPS, events))
    return replace(full, nodes=round(full.nodes * scale), events=events, timestamps=timestamps)
