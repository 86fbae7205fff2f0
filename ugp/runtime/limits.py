"""The cores and memory that this process may use, given its CPU affinity and its cgroups."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def get_cpu_limit(root: Path = Path("/")) -> int:
    """Return the usable core count, at least 1. `root` holds `proc` and `sys`."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits += [quota // period for quota, period in _read_cgroups(root, "cpu", filenames)]
    return max(1, min(limits))


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the usable bytes of memory. `root` holds `proc` and `sys`."""
    limits = [psutil.virtual_memory().total]
    for filename in ("memory.max", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _read_cgroups(root, "memory", [filename])]
    return min(limits)


def _read_cgroups(root: Path, controller: str, filenames: list[str]) -> Iterator[list[int]]:
    """Yield the integers in `filenames` for each enclosing cgroup (v1 or v2) that sets a limit."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, cgroup = root / "sys/fs/cgroup" / (controllers and controller), Path(path[1:])
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError):
                words = " ".join((mount / directory / name).read_text() for name in filenames)
                if all(word.isdigit() for word in words.split()):  # "max" and "-1" mean no limit
                    yield [int(word) for word in words.split()]
