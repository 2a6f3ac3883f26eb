"""Measures of binary scores. Ties count as scikit-learn counts them."""

import numpy as np

BINARY_METRICS = ("ap", "auc", "accuracy")


def binary_metrics(positive: np.ndarray, negative: np.ndarray) -> dict[str, float]:
    """From the logits of true cases and of false ones."""
    thresholds, ranks = np.unique(-np.concatenate([positive, negative]), return_inverse=True)
    hits, misses = (np.bincount(part, minlength=len(thresholds)) for part in np.split(ranks, [len(positive)]))
    found, wrong = hits.cumsum(), misses.cumsum()
    return {
        "ap": float(hits @ (found / (found + wrong)) / len(positive)),
        "auc": float(misses @ (found - hits / 2) / len(positive) / len(negative)),
        "accuracy": float(((positive > 0).sum() + (negative <= 0).sum()) / len(ranks)),
    }
