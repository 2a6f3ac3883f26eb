"""Tiny comparisons, and results made from given figures."""

from dytag_dist.config import Config, with_changes
from dytag_dist.experiments.comparing.results import Cell, Results, Row

METRIC = "transductive.ap"
STRICT = {"protocol": "strict", "eval.negatives": "random"}


def comparison_config(dataset, folder, changes=None):
    settings = {
        "data.path": str(dataset),
        "run.dir": str(folder),
        "model": {"dim": 8, "time_dim": 4, "neighbors": 4, "dropout": 0.0},
        "train": {"epochs": 1, "batch_size": 64, "lr": 0.01, "precision": "fp32"},
        "cluster.device": "cpu",
        "compare": {"models": ["moment", "jodie"], "seeds": 2, "parallel": 1},
    }
    return with_changes(with_changes(Config(), settings), changes or {})


def made_up(figures):
    """From {variant or Row: {dataset: a figure or None for each seed}}. The first is the reference."""
    cells = [
        Cell(
            row if isinstance(row, Row) else Row(row),
            dataset,
            seed,
            "runs/none",
            dict(STRICT),
            None if value is None else {METRIC: value},
        )
        for row, datasets in figures.items()
        for dataset, values in datasets.items()
        for seed, value in enumerate(values)
    ]
    return Results("link_prediction", "test", [METRIC], cells[0].row.variant, cells)
