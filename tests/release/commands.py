"""The work behind `0.1.0.tar.xz` and `losses.json`, in the public API, so that any release can repeat it.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/commands.py
"""

import json
import logging
import os
import signal
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pandas as pd

import dytag_dist as dytag
from dytag_dist.models.registry import MODELS, model_class

HERE = Path(__file__).parent
ROOT = "/stored"  # stands for the working directory in the archive's files
WORDS = ["tea", "rain on the roof", "a red bicycle", "fresh bread", "the night train", "chess"]
TINY = {"dim": 8, "token_dim": 4, "hidden": 8, "time_dim": 4, "neighbors": 4, "window": 16, "dropout": 0.0}
TINY |= {"partners": 3, "channel_dim": 4, "projection_dim": 12, "distillation": 0.0}


def events(first, count):
    """By arithmetic, since a library may change what a seed gives."""
    numbers = np.arange(first, first + count)
    src, dst = numbers**2 % 23 % 14, (numbers**3 % 29 + numbers // 40) % 17
    return pd.DataFrame(
        {
            "src": [f"n{node}" for node in src],
            "dst": [f"n{node}" for node in dst],
            "time": 10 * (numbers // 3),
            "note": [WORDS[word] if first == 0 else f"more {WORDS[word]}" for word in (src + dst) % 6],
            "weight": np.round(np.sin(numbers), 3),
            "kind": np.where((src + numbers // 7) % 2, "odd", "even"),
        }
    )


def import_events(frame, dataset, text=("note",), **options):
    nodes = pd.DataFrame({"id": [f"n{node}" for node in range(17)], "size": np.linspace(-3, 3, 17)})
    columns = {"text": text, "features": "weight", "label": "kind", "node_features": "size"}
    dytag.import_dataset(frame, dataset, bipartite=False, nodes=nodes, **columns, **options)


def settings(model, folder, **changes):
    keys = model_class(model).Settings.model_fields
    return dytag.make_config(
        {
            "data.path": "events",
            "run.dir": folder,
            "model": {"name": model} | {key: value for key, value in TINY.items() if key in keys},
            "train": {"epochs": 2, "batch_size": 16, "precision": "fp32", "keep_checkpoints": 1},
            "cluster.device": "cpu",
        },
        {key.replace("__", "."): value for key, value in changes.items()},
    )


def finished_runs():
    return {
        "pair": settings("moment_pair", "pair"),
        "edges": settings("tgn", "edges", task__name="edge_classification", protocol="published"),
        "nodes": settings(
            "jodie", "nodes", task__name="node_classification", task__hidden=8, task__dropout=0
        ),
        "e5": settings("moment", "e5", data__encoder="intfloat/e5-small-v2"),
    }


def half_finished_run(folder="half"):
    return settings("mpfa", folder)


def study():
    search = {"space": {"train.lr": [0.001, 0.01, 0.003]}, "sampler": "grid", "trials": 2, "parallel": 1}
    return settings("jodie", "study", tune=search)


def comparison():
    grid = {"models": ["jodie", "edgebank"], "seeds": 1, "parallel": 1}
    return settings("jodie", "comparison", compare=grid)


def first_steps(model, dataset, folder):
    """[loss, gradient norm] at each step."""
    brief = {"data__path": dataset, "train__max_steps": 8, "train__lr": 0.003, "eval__enabled": False}
    run = dytag.train(settings(model, folder, **brief))
    steps = map(json.loads, Path(run.path, "steps.jsonl").read_text().splitlines())
    return [[step["loss"], step["grad_norm"]] for step in steps]


def scores(folder, frame):
    return dytag.load_run(folder).predict(frame[["src", "dst", "time"]])["score"].tolist()


class StopAfterAnEpoch(logging.Handler):
    def emit(self, record):
        if "validation" in record.getMessage():
            signal.raise_signal(signal.SIGTERM)


def record_losses():
    import_events(events(0, 240), "numbers", text=())
    rows = [f"{json.dumps(name)}: {json.dumps(first_steps(name, 'numbers', name))}" for name in MODELS]
    (HERE / "losses.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def record_work():
    import_events(events(0, 240), "events")
    for config in finished_runs().values():
        dytag.train(config)
    dytag.tune(study())
    dytag.compare(comparison())
    expected = {"scores": {name: scores(name, events(0, 240).tail(20)) for name in finished_runs()}}
    expected["unbroken"] = dytag.train(half_finished_run("../unbroken")).metrics
    logging.getLogger("dytag_dist").setLevel(logging.INFO)
    logging.getLogger("dytag_dist").addHandler(StopAfterAnEpoch())
    with suppress(dytag.DytagError):
        dytag.train(half_finished_run())
    Path("expected.json").write_text(json.dumps(expected))
    relocate(Path.cwd(), str(Path.cwd()), ROOT)
    with tarfile.open(HERE / "0.1.0.tar.xz", "w:xz") as archive:
        archive.add(".")


def relocate(folder, old, new):
    for file in (*folder.rglob("*.yaml"), *folder.rglob("*.json")):
        file.write_text(file.read_text().replace(old, new))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DYTAG_CACHE"] = f"{scratch}/cache"
        for record in (record_losses, record_work):
            Path(scratch, record.__name__).mkdir()
            with chdir(Path(scratch, record.__name__)):
                record()
