"""Making a synthetic dataset."""

from pathlib import Path

from dytag_dist.data.dataset import Dataset
from dytag_dist.data.generator.writing import generate_dataset


def generate(
    dataset: str | Path, like: str, scale: float = 1.0, vectors: int | None = None, seed: int = 0
) -> Dataset:
    """Write a dataset shaped like the DTGB graph `like`, with ready `vectors` of that width or with text."""
    return generate_dataset(str(dataset), like, scale, vectors, seed)
