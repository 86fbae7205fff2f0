"""Connecting to an existing Ray cluster, or to a private one."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from ugp.errors import BadInputError
from ugp.runtime import ray_compat
from ugp.runtime.capacity import Capacity
from ugp.runtime.clock import IntervalTimer
from ugp.runtime.embedded import start_embedded_cluster
from ugp.runtime.interrupts import StopEvent
from ugp.runtime.limits import get_memory_limit
from ugp_envs.import_guard import IMPORT_GUARD

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10
_REMINDER_SECONDS = 60


def has_existing_cluster() -> bool:
    """Return whether RAY_ADDRESS names a cluster, or the program has called `ray.init`."""
    return _is_connected() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def check_device(device: str) -> None:
    """Refuse `device="cuda"` before a private cluster starts, if this machine has no GPU."""
    if device == "cuda" and not has_existing_cluster():
        import torch

        if not torch.cuda.is_available():
            raise BadInputError("device is cuda, but PyTorch finds no GPU on this machine")


def check_cluster_address() -> None:
    """Refuse a RAY_ADDRESS that is a URL or does not answer. Ray itself retries for minutes."""
    if _is_connected() or not has_existing_cluster():
        return
    address = os.environ["RAY_ADDRESS"]
    if "://" in address:
        raise BadInputError(
            f"RAY_ADDRESS must be the head's HOST:PORT or auto, got {address!r}; "
            "to reach a cluster from outside it, use `ray job submit`"
        )
    if not ray_compat.is_gcs_reachable(address, _CONNECT_TIMEOUT_SECONDS):
        raise BadInputError(
            f"no Ray head answers at RAY_ADDRESS={address}; unset it to use a private cluster"
        )


@contextmanager
def connect_cluster() -> Iterator[Capacity]:
    """Use the connected cluster, or else the one at RAY_ADDRESS, or else a private one."""
    check_cluster_address()
    with ExitStack() as stack:
        is_private = not has_existing_cluster()
        address = stack.enter_context(start_embedded_cluster()) if is_private else None
        import ray  # takes a second, which refusing bad input should not

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                # Ray puts the working directory first on its workers' `sys.path`.
                is_untrusted = IMPORT_GUARD.find_directory(Path.cwd())
                with chdir(sys.prefix) if is_untrusted else nullcontext():
                    ray.init(address, logging_level=logging.ERROR)
            except (ray.exceptions.AuthenticationError, ConnectionError, RuntimeError) as error:
                if is_private:
                    raise
                raise BadInputError(
                    f"cannot connect to RAY_ADDRESS={os.environ['RAY_ADDRESS']}: "
                    + " ".join(str(error).split())
                ) from None
        empty = Capacity(cores=1, learner_node_cores=1, gpus=0, is_private=is_private)
        if is_private:
            capacity = empty.with_nodes(ray.nodes())
            yield replace(capacity, memory=min(capacity.memory, get_memory_limit()))
        else:
            empty = replace(empty, is_autoscaled=ray_compat.has_autoscaler_v2())
            yield replace(empty, read_current=lambda: empty.with_nodes(ray.nodes())).get_current()


def wait_for_worker_node(capacity: Capacity, stop: StopEvent) -> Capacity:
    """Return the current capacity, once it includes a node with cores."""
    import ray

    if (capacity := capacity.get_current()).cores_by_node:
        return capacity
    request = ray.remote(num_cpus=1)(lambda: None).remote()  # makes an autoscaler add a node
    reminder = IntervalTimer(_REMINDER_SECONDS)
    while not (capacity := capacity.get_current()).cores_by_node:
        if reminder.poll():
            logger.warning("Waiting for a node with CPUs to join the cluster.")
        stop.wait(0.25)
        stop.raise_if_set()
    ray.cancel(request)
    return capacity


def get_application_error(error: Exception) -> BaseException | None:
    """Return the exception that a remote call's own code raised, or None for a Ray failure."""
    import ray

    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
    return None if isinstance(cause, ray.exceptions.RayError) else cause


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()
