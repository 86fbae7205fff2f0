"""Training through `ray job submit`, on a head that the benchmark starts."""

import time
from pathlib import Path
from typing import Any

from benchmarks.cluster import local_cluster
from benchmarks.measurement import read_steady_summary


def train_as_job(directory: Path, minutes: float) -> dict[str, Any]:
    """Return the run's summary, with the time from submission to exit as `job_seconds`."""
    with local_cluster() as cluster:
        cluster.start_head()
        start, flags = time.monotonic(), (f"--minutes={minutes}", f"--run-dir={directory / 'run'}")
        job = cluster.run("ray", "job", "submit", "--", "launch/hybrid.py", *flags)
        if job.wait(60 * minutes + 200):
            raise RuntimeError(f"the job failed:\n{job.stdout[-3000:]}")
        return read_steady_summary(directory / "run") | {"job_seconds": time.monotonic() - start}
