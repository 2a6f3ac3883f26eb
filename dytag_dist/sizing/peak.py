"""The most memory that a worker has held: the figure that `dytag plan` predicts."""

import threading
import time
import weakref

import psutil
import torch

_SECONDS_BETWEEN_SAMPLES = 0.02


def private_bytes(process: psutil.Process) -> int:
    """Resident memory, less the pages of mapped files, which workers share and the kernel may drop."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class PeakMemory:
    """From its creation on: on a GPU the most that tensors took, and on a CPU the most `private_bytes`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process, self._highest = device, psutil.Process(), 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        else:  # the kernel's own high-water mark counts mapped files
            threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    def read(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        now = private_bytes(self._process)
        self._highest = max(self._highest, now)
        return self._highest


def _watch(reference: "weakref.ref[PeakMemory]") -> None:
    while peak := reference():
        peak.read()
        del peak
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
