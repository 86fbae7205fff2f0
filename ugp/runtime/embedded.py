"""A private Ray cluster for one command, owned by a launcher process.

The launcher has its own session, so a signal to the command's process group leaves the learner
alive to return a last checkpoint. It kills Ray when its standard input closes, which also happens
when the command receives SIGKILL.
"""

import logging
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ugp.errors import FailedError
from ugp.runtime import fork_client, ray_compat
from ugp.runtime.clock import get_active_time
from ugp.runtime.fork_server import start_fork_server
from ugp.runtime.limits import get_cpu_limit
from ugp.runtime.loopback import get_client_environment, get_head_environment

logger = logging.getLogger(__name__)

_LAUNCHER_COMMAND = [sys.executable, "-P", "-m", __name__]
_START_TIMEOUT_SECONDS = 90
_START_ATTEMPTS = 3
_OBJECT_STORE_BYTES_PER_CORE = 128 * 2**20
# A single node without a dashboard needs few of Ray's periodic reports.
_LOW_OVERHEAD_VARIABLES = {
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    # Keeps a worker that has imported torch for the next evaluation.
    "RAY_idle_worker_killing_time_threshold_ms": "300000",
}


@contextmanager
def start_embedded_cluster() -> Iterator[str]:
    """Start the cluster, set the variables needed to connect to it, and yield its address."""
    with _set_ray_variables(get_client_environment() | _LOW_OVERHEAD_VARIABLES):
        for attempt in range(1, _START_ATTEMPTS + 1):
            with _start_launcher() as address:
                if address:
                    yield address
                    return
            logger.warning(f"Ray did not start (attempt {attempt} of {_START_ATTEMPTS}).")
    raise FailedError(f"Ray failed to start, or timed out after {_START_TIMEOUT_SECONDS} s")


@contextmanager
def _set_ray_variables(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    ray_compat.reload_environment_variables()
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)
        ray_compat.reload_environment_variables()


@contextmanager
def _start_launcher() -> Iterator[str]:
    """Yield the cluster's address, or "" if the launcher exits or times out first."""
    # Ray's socket paths must be short, and TMPDIR is often too long.
    directory = tempfile.mkdtemp(prefix="ugp-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    with subprocess.Popen(
        [*_LAUNCHER_COMMAND, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    ) as launcher:
        assert launcher.stdout is not None
        try:
            deadline, is_readable = get_active_time() + _START_TIMEOUT_SECONDS, False
            while not is_readable and get_active_time() < deadline:
                is_readable = bool(select.select([launcher.stdout], [], [], 1)[0])
            yield launcher.stdout.readline().strip() if is_readable else ""
        finally:
            launcher.send_signal(signal.SIGSTOP)  # so that it starts no further process
            _kill_cluster(launcher.pid, directory)
            launcher.kill()


def _run_launcher(directory: str) -> None:
    # Only the address may reach the pipe, whatever Ray and its children print.
    address_pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        os.environ.update(get_head_environment(Path(directory)))
        import ray  # noqa: F401 (before the fork, so that it is imported once)

        logging.getLogger("ray").setLevel(logging.ERROR)
        if can_fork := sys.platform == "linux":  # macOS's system libraries are not fork-safe
            start_fork_server(Path(directory), excluded_descriptor=address_pipe)
        address = ray_compat.start_head(
            Path(directory),
            cores=(core_count := get_cpu_limit()),
            object_store_bytes=_OBJECT_STORE_BYTES_PER_CORE * min(core_count, 16),
            worker_script=fork_client.__file__ if can_fork else None,
        )
        os.write(address_pipe, f"{address}\n".encode())
        sys.stdin.read()
    except BrokenPipeError:
        pass  # the command exited while Ray was starting
    except Exception:
        traceback.print_exc()
    finally:
        _kill_cluster(os.getpid(), directory)
        os._exit(0)


def _kill_cluster(launcher_pid: int, directory: str) -> None:
    """Kill the launcher's descendants. An orderly shutdown takes seconds and saves nothing."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(launcher_pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _run_launcher(sys.argv[1])
