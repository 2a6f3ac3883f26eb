"""Text encoding, beside a plain `transformers` loop over the same rows in file order."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import dytag_dist as dytag
from benchmarks.harness import Bench, Row, timed
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.loading import open_data
from dytag_dist.data.vectors import EncoderSettings, unit_rms
from dytag_dist.text.encoder import TextEncoder

PLAIN_BATCH = 32
MEDIAN_PHRASES = 20  # of a generated review; a phrase has about three words


def first_texts(dataset: Dataset, rows: int) -> list[str]:
    numbers = dataset.read("events", ["text"])["text"].to_numpy()
    if not numbers.any():
        numbers = dataset.read("nodes", ["text"])["text"].to_numpy()
    return dataset.read("texts")["text"].take(numbers[numbers > 0][:rows] - 1).to_pylist()


def plain_loop(settings: EncoderSettings, device: torch.device) -> Callable[[list[str]], np.ndarray]:
    tokenizer = AutoTokenizer.from_pretrained(settings.name)
    model = AutoModel.from_pretrained(settings.name).to(device).eval()
    options = {"padding": True, "truncation": True, "max_length": settings.max_tokens, "return_tensors": "pt"}

    @torch.no_grad()
    def run(texts: list[str]) -> np.ndarray:
        vectors = []
        for start in range(0, len(texts), PLAIN_BATCH):
            batch = tokenizer(texts[start : start + PLAIN_BATCH], **options).to(device)
            mask = batch["attention_mask"][..., None]
            vectors.append(((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu())
        return torch.cat(vectors).numpy()

    return run


def workloads(bench: Bench, rows: int) -> Iterator[tuple[str, str, list[str]]]:
    """A title, a dataset with text, and the texts to encode."""
    if bench.datasets:
        for title, path in bench.graphs.items():
            yield title, path, first_texts(Dataset.open(path), rows)
        return
    path = str(bench.new_folder() / "texts")
    phrases = first_texts(dytag.generate(path, "icews1819", 0.01), rows)
    yield "few texts", path, phrases
    random = np.random.default_rng(0)
    lengths = np.ceil(MEDIAN_PHRASES * random.lognormal(size=rows)).astype(int)
    yield "text per event", path, [" ".join(random.choice(phrases, length)) for length in lengths]


def encoding(bench: Bench) -> Iterator[Row]:
    for title, path, texts in workloads(bench, 4000 if bench.large else 500):
        *_, stored = open_data(dytag.make_config({"data.path": path}, bench.changes).data)
        if stored is None:  # the dataset brings its own vectors
            continue
        encoder, vectors, rates = TextEncoder(stored.settings, device="cpu"), [], []
        for run in (encoder.encode, plain_loop(stored.settings, encoder.device)):
            run(texts[:2])
            result, seconds = timed(partial(run, texts))
            vectors.append(unit_rms(result).astype(np.float32))
            rates.append(len(texts) / seconds)
        yield Row(f"encoding: {title}", rates[0], "rows/s", "plain transformers loop", rates[1])
        yield Row(f"least cosine with that loop: {title}", float(np.multiply(*vectors).mean(1).min()), "")
