"""Plain gloo workers. They are started once and reused, because importing torch is what costs."""

import multiprocessing
import os
import tempfile
import traceback
import uuid
from datetime import timedelta
from multiprocessing.connection import wait


def _serve(connection, backend):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    while True:
        rank, size, store, environment, function, args = connection.recv()
        os.environ.update(environment)
        if "nccl" in backend:
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, f"file://{store}", timedelta(minutes=5), size, rank)
        try:
            connection.send((True, function(*args)))
            dist.barrier()
        except BaseException:
            connection.send((False, traceback.format_exc()))
            return
        dist.destroy_process_group()


class GlooWorkers:
    def __init__(self, backend="gloo"):
        self.backend, self.processes, self.connections = backend, [], []
        # Kept to the end, since a worker still writes to its store after it has answered.
        self._stores = tempfile.TemporaryDirectory()

    def run(self, size, function, *args):
        """Each rank's result of a module-level `function`. One worker is this process, with no group."""
        if size == 1:
            return [function(*args)]
        self._start(size)
        store = f"{self._stores.name}/{uuid.uuid4().hex}"
        for rank, connection in enumerate(self.connections[:size]):
            ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"} | {k: str(v) for k, v in ranks.items()}
            connection.send((rank, size, store, environment, function, args))
        try:
            return self._results(self.connections[:size])
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def _start(self, size):
        context = multiprocessing.get_context("spawn")
        while len(self.processes) < size:
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(theirs, self.backend)))
            self.connections.append(ours)
            self.processes[-1].start()
            theirs.close()

    @staticmethod
    def _results(connections):
        results = {}
        while waiting := [connection for connection in connections if connection not in results]:
            ready = wait(waiting, timeout=500)
            assert ready, "the workers hang"
            for connection in ready:
                succeeded, results[connection] = connection.recv()
                assert succeeded, results[connection]
        return [results[connection] for connection in connections]
