"""Text shards encoded by Ray actors, each taking the next shard when it is free."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dytag_dist.cluster.session import ray_session
from dytag_dist.config.cluster import ClusterConfig
from dytag_dist.data.manifest import Shard
from dytag_dist.data.vectors import TextVectors
from dytag_dist.errors import ClusterError, DytagError
from dytag_dist.text.dataset_encoder import encode_shard, open_encoder

if TYPE_CHECKING:
    from dytag_dist.text.encoder import TextEncoder

SHARD_TIMEOUT_S = 12 * 3600  # a shard of long texts takes BERT hours on one core


class _Worker:
    def __init__(self, encoding: TextVectors, device: str, threads: int) -> None:
        self._encoding, self._device, self._threads = encoding, device, threads
        self._encoder: TextEncoder | None = None

    def encode(self, shard: Shard) -> int:
        # Not in the constructor, whose errors Ray reports as the actor's death.
        if self._encoder is None:
            import torch

            torch.set_num_threads(self._threads)
            self._encoder = open_encoder(self._encoding, self._device)
        encode_shard(self._encoding, self._encoder, shard)
        return shard.rows


def encode_on_workers(
    encoding: TextVectors, shards: Sequence[Shard], config: ClusterConfig, advance: Callable[[int], Any]
) -> None:
    config = config.model_copy(update={"workers": min(config.workers, len(shards))})
    with ray_session(config):
        import ray

        actors = _start_actors(encoding, config)
        try:
            pool = ray.util.ActorPool(actors)
            for shard in shards:
                pool.submit(lambda actor, shard: actor.encode.remote(shard), shard)
            while pool.has_next():
                advance(pool.get_next_unordered(SHARD_TIMEOUT_S))
        except (ray.exceptions.RayError, TimeoutError) as error:
            if isinstance(cause := getattr(error, "cause", None), DytagError):
                raise cause from None
            reason = str(cause or error).partition("\n")[0]
            raise ClusterError(f"an encoding worker failed: {reason}; the same command resumes") from error
        finally:
            for actor in actors:
                ray.kill(actor)


def _start_actors(encoding: TextVectors, config: ClusterConfig) -> list[Any]:
    import ray

    from dytag_dist.cluster.resources import check_capacity, wait_for_room, worker_shape

    shape = worker_shape(config)
    check_capacity(config, shape)
    wait_for_room(config, shape, lambda: False, time.monotonic() + config.max_wait)
    others = dict(shape.resources)
    worker = ray.remote(_Worker).options(
        num_cpus=others.pop("CPU"),
        num_gpus=others.pop("GPU", 0),
        memory=others.pop("memory", None),
        resources=others,
        max_restarts=config.max_restarts,
        max_task_retries=config.max_restarts,
    )
    device = "cuda" if shape.gpus else "cpu"
    return [worker.remote(encoding, device, shape.threads) for _ in range(config.workers)]
