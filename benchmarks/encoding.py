"""Text encoding against a plain `transformers` loop, and the time to build and to open the cache.

    python -m benchmarks.encoding DATASET [--rows 2000] [--encoder NAME]

Both encoders get the texts of the dataset's first events (of its nodes, if events have none), in order.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from dytag_dist.api.encoding import encode
from dytag_dist.config import Config
from dytag_dist.config.data import CacheConfig, DataConfig
from dytag_dist.data.cache import MachineCache, readable
from dytag_dist.data.dataset import Dataset
from dytag_dist.data.encoder import TextEncoder
from dytag_dist.data.loading import load_graph, open_data
from dytag_dist.data.vectors import EncoderSettings, unit_rms

PLAIN_BATCH = 32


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


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def compare_encoders(settings: EncoderSettings, texts: list[str]) -> None:
    encoder = TextEncoder(settings)
    print(f"{len(texts):,} rows, {len(set(texts)):,} distinct, {settings.name} on {encoder.device}")
    results = []
    for name, run in {"plain loop": plain_loop(settings, encoder.device), "dytag": encoder.encode}.items():
        run(texts[:PLAIN_BATCH])
        vectors, seconds = timed(partial(run, texts))
        results.append((unit_rms(vectors).astype(np.float32), seconds))
        print(f"{name:<12}{len(texts) / seconds:>10,.1f} rows/s")
    (plain, plain_seconds), (ours, seconds) = results
    print(f"ratio {plain_seconds / seconds:.2f}, least cosine {(plain * ours).mean(1).min():.4f}")


def time_cache(data: DataConfig) -> None:
    encode(Config(data=data))
    cache = MachineCache(CacheConfig(dir=str(MachineCache(CacheConfig()).scratch())))
    cold, warm = (timed(lambda: load_graph(data, cache))[1] for _ in range(2))
    size = readable(sum(entry.size for entry in cache.entries()))
    print(f"cache of {size}: built in {cold:.2f} s, opened in {warm * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--encoder")
    args = parser.parse_args()
    data, dataset, encoding = open_data(DataConfig(path=args.dataset, encoder=args.encoder))
    if encoding:
        compare_encoders(encoding.settings, first_texts(dataset, args.rows))
    time_cache(data)


if __name__ == "__main__":
    main()
