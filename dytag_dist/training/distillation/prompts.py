"""An event and its neighbourhood, written out for a language model."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from dytag_dist.data.dataset import Dataset
from dytag_dist.graph.stream import Stream

_TEXT_CHARACTERS = 100  # of each text, so that a long one does not crowd out the others


class Prompts:
    def __init__(self, dataset: Dataset, stream: Stream, neighbors: int) -> None:
        self.stream, self.neighbors = stream, neighbors
        shards = (_clipped(shard["text"]) for shard in dataset.scan("texts", ["text"]))
        self.texts = pa.concat_arrays([pa.array([None], pa.large_string()), *shards])  # text 0 is none
        nodes = dataset.read("nodes", ["id", "text"])
        self.names = pc.coalesce(self.texts.take(nodes["text"].to_numpy()), _clipped(nodes["id"]))
        self.event_texts: np.ndarray = dataset.read("events", ["text"])["text"].to_numpy()

    def of(self, events: Tensor) -> list[str]:
        """The event comes first, because a prompt that is too long loses its end."""
        src, dst, time = self.stream.src[events], self.stream.dst[events], self.stream.time[events]
        links = zip(events.tolist(), src.tolist(), dst.tolist(), strict=True)
        prompts = [
            f"{self._name(one)} interacts with {self._link(event, other)}" for event, one, other in links
        ]
        for role, nodes in (("first", src), ("second", dst)):
            history = self.stream.latest(nodes, time, self.neighbors)
            for row, earlier in enumerate(
                zip(history.events.tolist(), history.neighbors.tolist(), strict=True)
            ):
                if lines := [
                    self._link(event, node) for event, node in zip(*earlier, strict=True) if event >= 0
                ]:
                    prompts[row] += "\n- ".join([f"\nEarlier, the {role} interacted with", *lines])
        return prompts

    def _name(self, node: int) -> str:
        return self.names[node].as_py()

    def _link(self, event: int, node: int) -> str:
        text = self.texts[self.event_texts[event]].as_py()
        return f"{self._name(node)}: {text}" if text else self._name(node)


def _clipped(texts: pa.ChunkedArray) -> pa.Array:
    return pc.utf8_slice_codeunits(texts, 0, _TEXT_CHARACTERS).combine_chunks()
