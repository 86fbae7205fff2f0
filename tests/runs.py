"""Reading the files of a run, independently of the readers in ugp."""

import csv
import json
from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

STORED = Path(__file__).with_name("stored")


def read_episodes(run, name="episodes.csv"):
    if not (run / name).exists():
        return []
    with (run / name).open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["length"]]


def read_evaluations(run):
    """Return the scores of each (task, step), in the file's order."""
    scores = defaultdict(list)
    for row in read_episodes(run, "evaluations.csv"):
        scores[row["task"], int(row["step"])].append(float(row["score"]))
    return dict(scores)


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def read_saved_step(run):
    names = (path.stem for path in (run / "checkpoints").glob("step-*.safetensors"))
    return max((int(name.removeprefix("step-")) for name in names), default=0)


def read_curves(run):
    """Return the (step, value) points of each tag, exactly as the event files hold them."""
    points = defaultdict(list)
    for path in sorted((run / "tensorboard").rglob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                points[value.tag].append((event.step, value.simple_value))
    return points


def take_snapshot(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_no_step_twice(run):
    series = [[int(row["step"]) for row in read_episodes(run)]]
    series += [[step for step, _ in points] for points in read_curves(run).values()]
    for steps in series:
        assert steps == sorted(set(steps)) and steps[-1] <= read_summary(run)["steps"]
    assert len(series[0]) == read_summary(run)["episodes"]


def read_results(directory):
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_actor_count(run, after=0):
    """Return the actor count at the latest point, or None unless it is after step `after`."""
    step, count = (read_curves(run)["system/live_actors"] or [(0, 0)])[-1]
    return count if step > after else None
