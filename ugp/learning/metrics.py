"""The scalars, episodes and env errors that accumulate between two learner reports."""

from collections import defaultdict, deque
from statistics import fmean

from ugp.config.schema import Settings
from ugp.data.rollout import Rollout
from ugp.storage.checkpoint import Counters
from ugp.storage.records import EpisodeRecord
from ugp_envs.env_batch import Episode


class MetricsAccumulator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pending_episodes: deque[tuple[str, Episode]] = deque()
        self._episodes: list[EpisodeRecord] = []
        self._episode_info: list[tuple[str, float]] = []
        self._scalars: dict[str, list[float]] = defaultdict(list)
        self._env_errors: list[tuple[str, str]] = []
        self.dropped_steps = self._env_failures = 0

    def record_scalar(self, tag: str, value: float) -> None:
        self._scalars[tag].append(value)

    def add_rollout(self, rollout: Rollout) -> None:
        self._pending_episodes.extend(rollout.episodes)
        self._env_errors += rollout.env_errors
        self._env_failures += len(rollout.env_errors)

    def record_episodes(self, counters: Counters) -> int:
        """Give each pending episode a distinct step of the latest update. Return their count."""
        count = min(len(self._pending_episodes), self._settings.new_step_count)
        if self._settings.episodes:
            count = min(count, self._settings.episodes - counters.episodes)
        seconds = round(counters.seconds, 3)
        for step in range(counters.steps - count + 1, counters.steps + 1):
            task, episode = self._pending_episodes.popleft()
            self._episodes.append(EpisodeRecord(task, step, seconds, episode.score, episode.length))
            self._episode_info += [(f"{task}/info/{k}", value) for k, value in episode.info.items()]
        return count

    def take_episodes(self) -> list[EpisodeRecord]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_episode_info(self) -> list[tuple[str, float]]:
        episode_info, self._episode_info = self._episode_info, []
        return episode_info

    def take_env_errors(self) -> list[tuple[str, str]]:
        env_errors, self._env_errors = self._env_errors, []
        return env_errors

    def take_scalars(self) -> dict[str, float]:
        """Return each tag's mean since the previous call, and the totals since construction."""
        means = {tag: fmean(values) for tag, values in self._scalars.items()}
        self._scalars.clear()
        return means | {
            "system/dropped_steps": self.dropped_steps,
            "system/env_failures": self._env_failures,
        }
