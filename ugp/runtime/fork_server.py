"""Forks a private cluster's workers from a process that has imported Ray, torch and ugp once.

Those imports take seconds, and a study starts several workers for each run. Forked workers also
share the modules' memory. Ray starts `fork_client` in place of each worker.
"""

import gc
import importlib
import json
import os
import socketserver
import sys
from contextlib import suppress
from pathlib import Path

from ugp.runtime import ray_compat
from ugp.runtime.fork_client import ADDRESS_VARIABLE

# Importing these must start no thread and must not initialize CUDA: neither survives a fork.
PRELOADED_MODULES = (
    "ugp.learning.learner",
    "ugp.runtime.actor",
    "ugp.runtime.evaluation",
    "ugp.runtime.learner_service",
    "ugp.sampling.predictor",
)


def start_fork_server(directory: Path, excluded_descriptor: int) -> None:
    """Fork a server that ends with this process, and set `ADDRESS_VARIABLE` to its socket.

    Only this user may have access to `directory`. The server closes `excluded_descriptor`, and
    queues the requests that arrive during its imports.
    """
    os.environ[ADDRESS_VARIABLE] = address = str(directory / "fork")
    with _ForkServer(address, _WorkerHandler) as server:
        server.parent_pid = os.getpid()
        if os.fork() == 0:
            try:
                os.close(excluded_descriptor)
                preload_modules()
                server.serve_forever()
            finally:
                os._exit(0)


def preload_modules() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Ray's default, which NumPy reads on import
    gc.disable()
    for name in PRELOADED_MODULES:
        with suppress(Exception):  # a worker that needs the module reports the error
            importlib.import_module(name)
    gc.freeze()  # a collection in a worker would copy every page that it visits
    gc.enable()


class _ForkServer(socketserver.ForkingUnixStreamServer):
    max_children = request_queue_size = 2**16
    parent_pid: int

    def service_actions(self) -> None:
        super().service_actions()
        if os.getppid() != self.parent_pid:
            sys.exit()


class _WorkerHandler(socketserver.StreamRequestHandler):
    server: _ForkServer

    def handle(self) -> None:
        """Become the requested worker. The open connection keeps the client alive."""
        import numpy as np
        import torch

        self.server.socket.close()
        arguments, environment = json.loads(self.rfile.readline())
        os.environ.update(environment)
        os.setpgid(0, 0)  # Ray kills a dead worker's process group
        np.random.seed()
        torch.seed()
        ray_compat.run_worker(arguments)
