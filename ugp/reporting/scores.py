"""Summarizing and printing episode scores."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from ugp.sampling.episodes import EpisodeResult
from ugp_envs.reference_scores import normalize_score


class Score(NamedTuple):
    """The summary of one task's episodes. The field names are the keys of `--json`."""

    mean: float
    ci95: tuple[float, float] | tuple[None, None]  # Student's; undefined for one episode
    episodes: int
    steps: int
    inferred: float | None = None  # the fraction of steps with a correctly inferred task
    truncated: int = 0  # the scored episodes that ugp cut short
    failed: int = 0  # further episodes, in which the env raised


def compute_mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean and the half-width of Student's 95% interval, or None for one value."""
    from scipy.special import stdtrit

    if (count := len(values)) == 1:
        return values[0], None
    return fmean(values), float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)


def summarize_episodes(results: Collection[EpisodeResult]) -> Score:
    """Summarize `results`, of which at least one must have a score."""
    scored = [one for one in results if one.error is None]
    mean, margin = compute_mean_and_margin([one.score for one in scored])
    steps = sum(one.length for one in scored)
    inferred = [one.inferred_steps for one in scored if one.inferred_steps is not None]
    return Score(
        mean=mean,
        ci95=(None, None) if margin is None else (mean - margin, mean + margin),
        episodes=len(scored),
        steps=steps,
        inferred=sum(inferred) / steps if inferred else None,
        truncated=sum(one.is_cut for one in scored),
        failed=len(results) - len(scored),
    )


def print_scores(title: str, scores: Mapping[str, Score], *, intervals: bool = True) -> None:
    """Print a row for each task on standard output, omitting empty columns."""
    headings = ["Task", "Mean score", "Episodes", "Truncated", "Failed"]
    rows = [[*headings, "Human-normalised", "Task inferred"]]
    for task, score in scores.items():
        upper, normalized = score.ci95[1], normalize_score(task, score.mean)
        margin = upper - score.mean if intervals and upper is not None else None
        rows.append(
            [
                task,
                format_score(score.mean, margin),
                *(str(count or "") for count in (score.episodes, score.truncated, score.failed)),
                "" if normalized is None else f"{normalized:.1%}",
                "" if score.inferred is None else f"{score.inferred:.2%}",
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    header, *lines = zip(*columns, strict=True)
    print_table(title, header, lines)


def print_evaluations(means: Mapping[str, Mapping[int, float]], last_step: int) -> None:
    """Print each task's mean score at step 0 and at `last_step`."""
    rows = [
        [task, *(format_score(by_step[step]) if step in by_step else "" for step in (0, last_step))]
        for task, by_step in means.items()
    ]
    print_table("Evaluated:", ["Task", "Before", "After"], rows)


def format_score(mean: float, margin: float | None = None) -> str:
    magnitude = max(abs(mean), margin or 0)
    precision = ".2f" if magnitude < 10 else ".1f" if magnitude < 1000 else ",.0f"
    precision = ".2g" if 0 < magnitude < 0.01 else precision
    return f"{mean:z{precision}}" + ("" if margin is None else f" ± {margin:{precision}}")


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(headings[0], box=None, pad_edge=False)
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    print(title, flush=True)
    Console(markup=False, emoji=False, width=1000).print(table)  # wide, so that no number wraps
