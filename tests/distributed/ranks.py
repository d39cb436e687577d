"""Four gloo ranks on loopback that stay up between tests, and run the function that they are sent."""

import datetime
import importlib
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

WORLD = 4
PATIENCE = 120  # seconds; a rank that takes longer is hung


def serve(rank, store, connection):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    importlib.import_module("tests.conftest")  # sets up the interpreter
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    pairs = [dist.new_group([first, first + 2]) for first in (0, 1)]  # a rank's number in its pair is not its own
    while True:
        function, size, arguments = connection.recv()
        try:
            torch.manual_seed(0)
            function(pairs[rank % 2] if size == 2 else dist.group.WORLD, *arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}:\n{traceback.format_exc()}")


class Ranks:
    def __init__(self):
        self.processes, self.connections = [], []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=serve, args=(rank, f"{self.folder.name}/store", theirs)))
            self.processes[-1].start()
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
        self.processes, self.connections = [], []

    def run(self, size, function, *arguments):
        """Calls `function(group, *arguments)` on every rank, in groups of `size`."""
        if not self.processes:
            self.start()
        waiting = list(self.connections)
        for connection in waiting:
            connection.send((function, size, arguments))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            if failure := ready[0].recv() if ready else "a rank hung":
                self.stop()  # the others may be waiting for it
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])


def summed(x, group):
    total = x.clone()
    dist.all_reduce(total, group=group)
    return total
