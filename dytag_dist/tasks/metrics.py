"""Measures of scores, classes and ranks. Ties and absent classes count as scikit-learn counts them."""

import numpy as np

BINARY_METRICS = ("ap", "auc", "accuracy")
CLASS_METRICS = ("f1", "precision", "recall", "accuracy")
_HITS = (1, 3, 10)
RANKING_METRICS = ("mrr", *(f"hits@{k}" for k in _HITS))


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


def class_metrics(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Each class weighs as much as it occurs. One that is never predicted has precision 0."""
    classes = max(labels.max(), predicted.max()) + 1
    true, claimed, right = (
        np.bincount(part, minlength=classes) for part in (labels, predicted, labels[labels == predicted])
    )
    weights, accuracy = true / len(labels), float(right.sum() / len(labels))
    return {
        "f1": float(weights @ (2 * right / (true + claimed).clip(1))),
        "precision": float(weights @ (right / claimed.clip(1))),
        "recall": accuracy,  # the weights cancel its denominators
        "accuracy": accuracy,
    }


def one_against_rest_auc(labels: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The mean over the classes that occur, from [cases, classes] scores. Nothing if only one occurs."""
    present = np.unique(labels)
    if len(present) < 2:
        return {}
    areas = [binary_metrics(scores[labels == c, c], scores[labels != c, c])["auc"] for c in present]
    return {"auc": float(np.mean(areas))}


def ranking_metrics(above: np.ndarray, tied: np.ndarray) -> dict[str, float]:
    """From how many rivals beat, and tie with, each true case. Means over every order of the ties."""
    places = tied + 1
    harmonic = np.append(0, np.cumsum(1 / np.arange(1, (above + places).max() + 1)))
    sums = [harmonic[above + places] - harmonic[above], *((k - above).clip(0, places) for k in _HITS)]
    return {name: float(np.mean(total / places)) for name, total in zip(RANKING_METRICS, sums, strict=True)}
