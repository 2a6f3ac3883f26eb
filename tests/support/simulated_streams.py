"""The order of work on simulated CUDA streams. Only events and waits order two streams, never good luck."""

import threading
import traceback
from collections import Counter

faults = []
_thread = threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = Counter()  # for each stream, how much of its work precedes this one's next

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def __enter__(self):
        _thread.before, _thread.stream = current(), self

    def __exit__(self, *_):
        _thread.stream = _thread.before


MAIN = Stream()


def current():
    return getattr(_thread, "stream", MAIN)


def caller():
    """The innermost line of the product that is running."""
    frames = (frame for frame in traceback.walk_stack(None) if "dytag_dist" in frame[0].f_code.co_filename)
    frame, line = next(frames, (None, 0))
    return f"{frame.f_code.co_filename.rpartition('dytag_dist')[2]}:{line}" if frame else "a test"


class Allocation:
    """Device memory. Once freed it returns to the stream that made it, as in torch's caching allocator."""

    def __init__(self):
        self.home, self.recorded, self.uses, self.writes = current(), set(), {}, {}
        self.use(writing=True)

    def use(self, writing=False):
        stream = current()
        if not _follows(stream, self.uses if writing else self.writes):
            faults.append(f"{caller()} races with another stream")
        stream.clock[stream] += 1
        self.uses[stream] = stream.clock[stream]
        if writing:
            self.writes = {stream: stream.clock[stream]}
        if stream is not self.home and stream not in self.recorded:
            self.borrower = caller()

    def __del__(self):
        if not _follows(
            self.home, {other: at for other, at in self.uses.items() if other not in self.recorded}
        ):
            faults.append(f"memory may be reused while {self.borrower} still reads it")


def _follows(stream, work):
    return all(stream.clock[other] >= at for other, at in list(work.items()))
