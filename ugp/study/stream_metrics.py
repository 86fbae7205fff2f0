"""How well the agent of a stream followed its tasks, and how soon it remembered them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ugp.storage.records import EpisodeRecord, StreamRecord

_RECOVERED_FRACTION = 0.9
_RECOVERY_EPISODES = 20
_FINAL_FRACTION = 0.25  # of a visit, whose episodes give its score


class Visit(NamedTuple):
    """One entry of the schedule. `episodes` have the step at which each is estimated to start."""

    task: str
    start: int
    stop: int
    heads: list[tuple[int, int]]  # the first step and the index of each head that acted, in turn
    episodes: list[tuple[int, EpisodeRecord]]

    def compute_final_score(self) -> float | None:
        threshold = self.stop - _FINAL_FRACTION * (self.stop - self.start)
        scores = [episode.score for _, episode in self.episodes if episode.step >= threshold]
        return fmean(scores) if scores else None


class StreamHistory:
    """The logs of a stream with `env_count` envs, up to `last_step`."""

    def __init__(
        self,
        records: Sequence[StreamRecord],
        episodes: Sequence[EpisodeRecord],
        last_step: int,
        env_count: int,
    ) -> None:
        self.records = [record for record in records if record.step < last_step]
        self.steps = np.array([*(record.step for record in self.records), last_step])
        self.episodes = [episode for episode in episodes if episode.step <= last_step]
        self.visits, self._env_count, index = list[Visit](), env_count, -1
        for task, step, visit_index, head in self.records:
            if visit_index > index:
                self.visits[-1:] = [one._replace(stop=step) for one in self.visits[-1:]]
                self.visits.append(Visit(task, step, last_step, [], []))
            # Around a switch, a slower actor may still deliver the previous visit's rollouts.
            if visit_index >= index and head not in [
                last for _, last in self.visits[-1].heads[-1:]
            ]:
                self.visits[-1].heads.append((step, head))
            index = max(index, visit_index)
        starts = [visit.start for visit in self.visits]
        for episode in self.episodes:
            latest = int(np.searchsorted(starts, episode.step))
            for visit in self.visits[max(0, latest - 2) : latest][::-1]:
                if visit.task == episode.task:
                    start = max(visit.start, episode.step - episode.length * env_count)
                    visit.episodes.append((start, episode))
                    break

    def match_heads(self) -> dict[int, str]:
        """Return the pairing of heads with distinct tasks that agrees on the most steps."""
        from scipy.optimize import linear_sum_assignment

        tasks = list(dict.fromkeys(record.task for record in self.records))
        counts = np.zeros((1 + max(record.head for record in self.records), len(tasks)))
        for record, length in zip(self.records, np.diff(self.steps), strict=True):
            counts[record.head, tasks.index(record.task)] += length
        pairs = zip(*linear_sum_assignment(counts, maximize=True), strict=True)
        return {int(head): tasks[task] for head, task in pairs if counts[head, task]}

    def measure(self) -> dict[str, float]:
        """Return the metrics by their names in `results.csv`. One that is undefined is omitted."""
        matches = self.match_heads()
        is_correct = [matches.get(record.head) == record.task for record in self.records]
        delays = list(self._measure_delays())
        detected = [delay for delay in delays if delay is not None]
        recoveries = list(self._measure_recoveries())
        change_count = len(self._list_head_changes())
        metrics = {
            "inferred_fraction": np.average(is_correct, weights=np.diff(self.steps)),
            "head_count": len({record.head for record in self.records}),
            "false_alarms": change_count - len(detected),
            "missed_switches": len(delays) - len(detected),
        }
        if detected:
            metrics |= {"detection_delay": fmean(detected), "max_detection_delay": max(detected)}
        if recoveries:
            metrics["recovery_steps"] = fmean(steps for steps, _ in recoveries)
            metrics["unrecovered_visits"] = sum(not is_reached for _, is_reached in recoveries)
        return {name: float(value) for name, value in metrics.items()}

    def compute_final_scores(self) -> dict[str, float]:
        """Return each task's score at the end of its last visit that has one."""
        scores = ((visit.task, visit.compute_final_score()) for visit in self.visits)
        return {task: score for task, score in scores if score is not None}

    def _list_head_changes(self) -> list[int]:
        heads = [head for visit in self.visits for _, head in visit.heads]
        return [head for previous, head in pairwise(heads) if head != previous]

    def _measure_delays(self) -> Iterator[float | None]:
        """Yield each switch's steps of one env before the visit's main head acts, or else None."""
        for previous, visit in pairwise(self.visits):
            if visit.task != previous.task:
                steps = [*(step for step, _ in visit.heads), visit.stop]
                step, head = visit.heads[int(np.diff(steps).argmax())]
                is_missed = head == previous.heads[-1][1]
                yield None if is_missed else (step - visit.start) / self._env_count

    def _measure_recoveries(self) -> Iterator[tuple[int, bool]]:
        """Yield each return's steps to recovery, or else its length, and whether it recovered.

        Episodes are ordered by their start, since the short ones of an agent end first.
        """
        earlier: dict[str, float | None] = {}
        for previous, visit in zip([None, *self.visits], self.visits, strict=False):
            score, earlier[visit.task] = earlier.get(visit.task), visit.compute_final_score()
            if score is None or (previous and previous.task == visit.task) or not visit.episodes:
                continue
            starts, scores = np.array(sorted((s, one.score) for s, one in visit.episodes)).T
            window = min(_RECOVERY_EPISODES, len(scores))
            means = np.convolve(scores, np.ones(window), "valid") / window
            reached = np.flatnonzero(means >= score - (1 - _RECOVERED_FRACTION) * abs(score))
            end = starts[reached[0] + window // 2] if len(reached) else visit.stop
            yield int(end) - visit.start, bool(len(reached))
