"""Import a DataFrame, train, predict, append and train on. Run as `python quickstart.py NEW_FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dytag_dist as dytag


def purchases(first_day: str, count: int) -> pd.DataFrame:
    """Made up: 40 users, each of whom keeps to three of 30 items."""
    random = np.random.default_rng(count)
    users = random.integers(40, size=count)
    items = (users + random.integers(3, size=count)) % 30
    times = pd.date_range(first_day, periods=count, freq="h")
    return pd.DataFrame({"user": [f"u{n}" for n in users], "item": [f"i{n}" for n in items], "at": times})


def main(folder: Path) -> None:
    dataset = folder / "purchases"
    dytag.import_dataset(purchases("2024-01-01", 1000), dataset, src="user", dst="item", time="at")
    settings = {"data.path": str(dataset), "model.name": "tgn", "model.dim": 32, "train.epochs": 2}
    run = dytag.train(settings, {"run.dir": str(folder / "first")})

    dytag.import_dataset(purchases("2024-03-01", 200), dataset, append=True)
    queries = pd.DataFrame({"user": ["u1", "somebody new"], "item": ["i2", "i2"], "at": "2024-04-01"})
    print(run.predict(queries))  # from the longer history, with the same weights
    print(run.recommend(queries, top=3, exclude_linked=True))
    run.embed(folder / "embeddings.parquet")

    later = dytag.train({"train.init_from": run.path, "train.epochs": 1, "run.dir": str(folder / "second")})
    print(later.metrics["test"]["transductive"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
