"""Running the product as a subprocess, and inspecting the processes that it starts."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

CHECKOUT = Path(__file__).parent.parent
_MARKER_VARIABLE = "UGP_COMMAND"


def wait_until(condition: Callable[[], Any], timeout: float = 120) -> Any:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {timeout} s")
        time.sleep(0.1)
    return result


def kill_processes(processes: Sequence[psutil.Process], grace: float = 1) -> None:
    """Kill the first, then the rest. A private Ray removes its files within `grace` seconds."""
    for group in (processes[:1], processes):
        for process in group:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=grace)


class Command:
    """A process in its own session. Its descendants inherit a marker in their environment."""

    def __init__(self, *arguments: object, cwd: Path, env: Mapping[str, str] | None = None) -> None:
        self._marker = uuid.uuid4().hex
        self._stdout, self._stderr = (tempfile.NamedTemporaryFile() for _ in range(2))  # noqa: SIM115
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=cwd,
            env={**os.environ, _MARKER_VARIABLE: self._marker, "PATH": path, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            start_new_session=True,
        )

    @property
    def stdout(self) -> str:
        return Path(self._stdout.name).read_text()

    @property
    def stderr(self) -> str:
        return Path(self._stderr.name).read_text()

    def wait(self, timeout: float = 200) -> int:
        return self.process.wait(timeout)

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        def check_condition() -> Any:
            has_ended, result = self.process.poll() is not None, condition()
            if has_ended and not result:
                raise RuntimeError(f"the command exited:\n{self.stdout}{self.stderr}")
            return result

        try:
            return wait_until(check_condition)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.stdout}{self.stderr}") from None

    def list_processes(self) -> list[psutil.Process]:
        """Return this process, then every live process that it started, orphans included."""
        members: dict[int, psutil.Process] = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARKER_VARIABLE) == self._marker:
                    members |= {p.pid: p for p in [process, *process.children(True)]}
        return sorted(members.values(), key=lambda member: member.pid != self.process.pid)

    def find_workers(self, kind: str) -> list[psutil.Process]:
        return self.find_programs(f"ray::{kind}")

    def find_programs(self, program: str) -> list[psutil.Process]:
        """Return the command's processes whose program name starts with `program`."""
        matches = []
        for process in self.list_processes():
            with suppress(psutil.Error):
                if Path("".join(process.cmdline()[:1])).name.startswith(program):
                    matches.append(process)
        return matches

    def kill(self, grace: float = 1) -> None:
        processes = self.list_processes()
        self.process.kill()
        self.process.wait()
        kill_processes(processes, grace)
