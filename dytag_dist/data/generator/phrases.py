"""What nodes and events say. A phrase is a row of word numbers, spelled as text or summed as a vector."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dytag_dist.data.generator.stream import Population

SUBJECTS = (  # a line for each topic
    "pizza pasta bakery soup cheese salad grill dessert",
    "guitar piano jazz opera drums choir violin concert",
    "football tennis hockey rugby cricket boxing cycling golf",
    "software compiler database server laptop router browser kernel",
    "loans stocks bonds taxes audit budget pension banking",
    "flights hotels cruise airport passport luggage resort tourism",
    "roses seeds orchard lawn soil shrubs greenhouse flowers",
    "surgery clinic vaccine nursing therapy pharmacy doctors hospital",
)
FAME = "obscure known popular famous"
FAME_CUTS = (-0.5, 0.5, 1.5)
STYLES = "friendly formal cheap elegant noisy quiet modern rustic strict playful"
VERDICTS = "excellent poor decent awful good urgent late surprising routine confusing"
SUBJECTS_PER_TOPIC = len(SUBJECTS[0].split())
NOISE_WORDS, NOISE_POOL = 3, 1024


class Phrases:
    def __init__(self, classes: int, rng: np.random.Generator) -> None:
        self._rng = rng
        verdicts = VERDICTS.split()
        labels = [
            f"{verdicts[label % len(verdicts)]} {label // len(verdicts) or ''}".strip()
            for label in range(classes)
        ]
        groups = [" ".join(SUBJECTS).split(), FAME.split(), STYLES.split(), labels]
        self.words = [word for group in groups for word in group]
        self._fame, self._style, self._verdict = np.cumsum([len(group) for group in groups[:-1]])

    def of_nodes(self, side: Population, node: np.ndarray) -> np.ndarray:
        """Such as "famous rustic pizza soup"."""
        topic = node % side.topics
        fame = self._fame + np.digitize(side.fame[node], FAME_CUTS)
        return np.stack([fame, self._style + side.style[node], self.subject(topic), self.subject(topic)], 1)

    def of_events(self, label: np.ndarray, *subjects: np.ndarray) -> np.ndarray:
        """Such as "excellent pasta"."""
        return np.stack([self._verdict + label, *subjects], 1)

    def subject(self, topic: np.ndarray) -> np.ndarray:
        return topic * SUBJECTS_PER_TOPIC + self._rng.integers(SUBJECTS_PER_TOPIC, size=len(topic))


def spell(words: list[str], phrases: np.ndarray, first_serial: int | None) -> pa.Array:
    """Serial numbers make texts distinct that have the same words."""
    vocabulary = pa.array(words)
    columns = [vocabulary.take(column) for column in phrases.T]
    if first_serial is not None:
        columns.append(pa.array(np.arange(len(phrases)) + first_serial).cast(pa.string()))
    return pc.binary_join_element_wise(*columns, " ")


class WordVectors:
    """Stands in for an encoder: subjects of one topic lie close, and noise makes every vector distinct."""

    def __init__(self, words: int, width: int, rng: np.random.Generator) -> None:
        self._words, self._rng = words, rng
        self._table = 0.5 * rng.standard_normal((words + NOISE_POOL, width), np.float32)
        topics = rng.standard_normal((len(SUBJECTS), width), np.float32).repeat(SUBJECTS_PER_TOPIC, axis=0)
        self._table[: len(topics)] = 0.5 * (self._table[: len(topics)] + topics)
        self._table[words:] *= 0.5

    def __call__(self, phrases: np.ndarray) -> np.ndarray:
        import torch

        noise = self._words + self._rng.integers(NOISE_POOL, size=(len(phrases), NOISE_WORDS))
        bags = torch.from_numpy(np.hstack([phrases, noise]))
        return (
            torch.nn.functional.embedding_bag(bags, torch.from_numpy(self._table), mode="sum").half().numpy()
        )
