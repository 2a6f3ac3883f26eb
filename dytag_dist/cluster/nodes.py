"""Questions put to every node of the cluster, above all whether it sees the job's paths."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from glob import iglob
from pathlib import Path
from typing import Any, TypeVar

import ray

from dytag_dist.cluster.resources import live_nodes
from dytag_dist.errors import ClusterError, DytagError, StorageError
from dytag_dist.storage import Location

T = TypeVar("T")

ANSWER_TIMEOUT_S = 120


def on_every_node(question: Callable[..., T], *arguments: Any) -> dict[str, T | ClusterError]:
    """Each node's answer, or its failure, by node name. Reserves nothing, so busy nodes answer too."""
    ask = ray.remote(num_cpus=0, max_retries=0, max_calls=1, scheduling_strategy="DEFAULT")(question)
    pending = {
        name: ask.options(label_selector={"ray.io/node-id": node_id}).remote(*arguments)
        for name, node_id in _node_ids().items()
    }
    ready, _ = ray.wait(list(pending.values()), num_returns=len(pending), timeout=ANSWER_TIMEOUT_S)
    return {name: _answer(reference, reference in ready) for name, reference in pending.items()}


def check_paths(reads: Sequence[str], writes: Sequence[str]) -> None:
    """Raise unless every node finds each of `reads`, and shares the storage of each of `writes`."""
    problems = path_problems(reads, writes)
    for problem in filter(None, problems.values()):
        nodes = [name for name in problems if problems[name] == problem]
        where = "every node" if len(nodes) == len(problems) else f"node {', '.join(nodes[:5])}"
        raise ClusterError(f"on {where}: {problem}")


def path_problems(reads: Sequence[str], writes: Sequence[str]) -> dict[str, str | None]:
    with _markers(writes) as markers:
        answers = on_every_node(_first_problem, list(reads), markers)
    return {name: str(answer) if answer else None for name, answer in answers.items()}


def _node_ids() -> dict[str, str]:
    nodes = live_nodes()
    hosts = Counter(node["NodeManagerHostname"] for node in nodes)
    return {
        host if hosts[host] == 1 else f"{host}/{node['NodeID'][:6]}": node["NodeID"]
        for node in nodes
        for host in [node["NodeManagerHostname"]]
    }


def _answer(reference: Any, ready: bool) -> Any:
    if not ready:
        ray.cancel(reference, force=True)
        return ClusterError(f"no answer within {ANSWER_TIMEOUT_S} s")
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        return ClusterError(str(error).strip().rpartition("\n")[2])


@contextmanager
def _markers(writes: Sequence[str]) -> Iterator[dict[str, str]]:
    """A new file at each destination. Nodes that cannot read it have storage of their own there."""
    markers: dict[str, str] = {}
    try:
        for path in writes:
            marker = _marker_for(Location(path))
            marker.write_bytes(b"")
            markers[path] = marker.url
        yield markers
    finally:
        for url in markers.values():
            with suppress(StorageError):
                Location(url).remove()


def _marker_for(destination: Location) -> Location:
    name = f".{uuid.uuid4().hex}.partial"
    if not destination.is_local:
        return destination / name
    path = Path(destination.url)
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    if folder == folder.parent:
        raise ClusterError(f"no part of {path} exists on the cluster; use a URL or a shared folder")
    return Location(folder / name)


def _first_problem(reads: list[str], markers: dict[str, str]) -> str | None:
    try:
        for path in reads:
            if not _is_there(Location(path)):
                return f"{path} does not exist; use a URL or a folder that all nodes share"
        for path, marker in markers.items():
            if not Location(marker).exists():
                return f"{path} is not on storage that all nodes share; use a URL or a shared folder"
            Location(marker).write_bytes(b"")
    except DytagError as error:
        return str(error)
    return None


def _is_there(source: Location) -> bool:
    if source.exists():
        return True
    if source.is_local:
        return any(iglob(source.url, recursive=True))  # noqa: PTH207
    with source.access() as (fs, pattern):
        return bool(fs.glob(pattern))
