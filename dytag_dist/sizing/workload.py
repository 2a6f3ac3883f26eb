"""Whether a batch gives each of its workers enough to do."""

from dytag_dist.config import Config

# Below these, most of a step is the part that does not shrink with its events. The GPU's is assumed.
_FEWEST_ON_A_CPU, _FEWEST_ON_A_GPU = 64, 512


def too_little_work(config: Config, on_gpus: bool) -> str | None:
    """Why a resolved config's workers would not pay, and what to change."""
    train, workers = config.train, config.cluster.workers
    sharers, fewest = workers // train.groups, _FEWEST_ON_A_GPU if on_gpus else _FEWEST_ON_A_CPU
    window = (config.model.model_extra or {}).get("window") if config.rules.causal else None
    batch = min(train.batch_size, window or train.batch_size)
    if sharers == 1 or batch >= sharers * fewest:
        return None
    enough = sharers * fewest
    changes = [f"model.window={enough}"] if window and window < enough else []
    if train.batch_size < enough:
        suited = train.lr_batch_size or train.batch_size * train.groups
        changes += [f"train.batch_size={enough}", f"train.lr_batch_size={suited}"]
    return (
        f"each of {workers} workers gets about {batch / sharers:.3g} events a step, and a "
        f"{'GPU' if on_gpus else 'CPU'} worker needs about {fewest} to pay; for a new run set "
        f"{' '.join(changes)}, or use cluster.workers={train.groups * max(1, batch // fewest)}"
    )
