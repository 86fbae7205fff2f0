"""The boundary between a stream's true tasks, which the logs need, and its learner."""

import bisect
from collections import deque
from dataclasses import replace

import numpy as np
from torch import Tensor

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.config.streams import ACTING_HEAD, TaskSchedule, get_head_name, hide_schedule, hide_specs
from ugp.data.messages import Weights
from ugp.data.rollout import Rollout
from ugp.data.task_router import Routing
from ugp.learning.metrics import MetricsAccumulator
from ugp.learning.stream_learner import StreamLearner
from ugp.storage.checkpoint import Checkpoint, select_heads
from ugp.storage.records import LearnerReport, StreamRecord
from ugp_envs.registry import is_built_in
from ugp_envs.spec import TaskSpec

_HEAD_STEPS_KEY = "head_steps"  # in a checkpoint's `statistics`


class StreamTrainer:
    """Has the interface of `Learner`, and passes a `StreamLearner` nothing of the schedule.

    With `task_labels` given, it tells that learner which head to use. Every collected step counts
    in `counters.steps`, trained on or not, so that the schedule and the logs share one clock.
    """

    def __init__(
        self,
        settings: Settings,
        plan: ResourcePlan,
        specs: dict[str, TaskSpec],
        resumed: Checkpoint | None = None,
    ) -> None:
        self._settings, self._specs = plan.apply_to(settings), specs
        self._has_labels = settings.task_labels == "given"
        self._stream = StreamLearner(
            hide_schedule(settings),
            plan,
            hide_specs(specs)[ACTING_HEAD],
            resumed and resumed.stream,
            max_heads=None if self._has_labels else settings.max_heads,
            scales_rewards=not all(map(is_built_in, specs)),
        )
        self.learner = learner = self._stream.learner
        self.counters = learner.counters
        # Each thread has its own, since a random schedule is extended as it is read.
        self._request_schedule, self._schedule = TaskSchedule(settings), TaskSchedule(settings)
        self._received_steps, self._counted_drops = self.counters.steps, 0
        self._rollout_steps = plan.envs_per_task * settings.rollout_length
        self._unlogged: deque[tuple[int, Rollout]] = deque()  # each after its first step
        self._metrics = MetricsAccumulator(hide_schedule(settings))
        self._records: list[StreamRecord] = []
        self._latest_record: StreamRecord | None = None
        # The steps of each task under each head. They are halved at each visit of the task.
        self._head_steps = np.zeros((len(specs), max(len(specs), settings.max_heads)))
        if resumed:
            self._head_steps[:] = resumed.statistics[_HEAD_STEPS_KEY]

    @property
    def required_version(self) -> float:
        """The weight version that actors need before their next rollout."""
        return self._stream.required_version

    def set_actor_count(self, count: int) -> None:
        self._stream.set_actor_count(count)

    def announce_rollout(self, in_flight_count: int) -> int:
        """Return the first step of the next rollout. The thread that prepares rollouts calls it."""
        step = self._received_steps + in_flight_count * self._rollout_steps
        if self._has_labels:
            self._stream.requested_head = self._get_task_index(step)
        return step

    def prepare_rollout(self, rollout: Rollout) -> Routing:
        self._unlogged.append((self._received_steps, rollout))
        self._received_steps += self._rollout_steps
        unlabelled = replace(rollout, visit=0, episodes=[], env_errors=[])
        first_step = rollout.visit * self._settings.task_steps
        if self._has_labels and self._get_task_index(first_step) != self._stream.requested_head:
            unlabelled = replace(unlabelled, version=-1)  # it was in flight during a switch
        return self._stream.prepare_rollout(unlabelled)

    def store_rollout(self, routing: Routing) -> None:
        self._stream.store_rollout(routing)

    def prepare_batch(self) -> bool:
        return self._stream.prepare_batch()

    def update(self) -> None:
        counters, dropped_steps = self.counters, self.learner.dropped_steps
        counters.steps += dropped_steps - self._counted_drops
        self._counted_drops = dropped_steps
        self.learner.update()
        while self._unlogged and self._unlogged[0][0] < counters.steps:
            self._log_rollout(*self._unlogged.popleft())
        counters.episodes += self._metrics.record_episodes(counters)

    def get_acting_state(self) -> dict[str, Tensor]:
        return select_heads(self.learner.get_acting_state(), {ACTING_HEAD: self._stream.head_name})

    def get_weights(self) -> Weights:
        weights = self.learner.get_weights()
        arrays = select_heads(weights.arrays, {ACTING_HEAD: self._stream.head_name})
        return replace(weights, arrays=arrays)

    def create_checkpoint(self) -> Checkpoint:
        return self._label_checkpoint(self.learner.create_checkpoint())

    def take_report(self, *, checkpoint: bool) -> LearnerReport:
        report, metrics = self.learner.take_report(checkpoint=checkpoint), self._metrics
        records, self._records = self._records, []
        scalars = {"system/env_failures": metrics.take_scalars()["system/env_failures"]}
        scalars |= {"stream/head": self._stream.head}
        scalars |= {"stream/head_count": len(self.learner.agent.specs)}
        return replace(
            report,
            episodes=metrics.take_episodes(),
            episode_info=metrics.take_episode_info(),
            env_errors=metrics.take_env_errors(),
            stream_records=records,
            scalars=report.scalars | scalars,
            checkpoint=report.checkpoint and self._label_checkpoint(report.checkpoint),
        )

    def _get_task_index(self, step: int) -> int:
        schedule = self._request_schedule
        return self._settings.tasks.index(schedule.get_task(schedule.get_visit(step)))

    def _log_rollout(self, step: int, rollout: Rollout) -> None:
        task, changes = self._schedule.get_task(rollout.visit), self._stream.head_changes
        _, head = changes[max(0, bisect.bisect(changes, (rollout.version, np.inf)) - 1)]
        episodes = [(task, episode) for _, episode in rollout.episodes]
        env_errors = [(task, message) for _, message in rollout.env_errors]
        self._metrics.add_rollout(replace(rollout, episodes=episodes, env_errors=env_errors))
        head_steps, latest = self._head_steps[self._settings.tasks.index(task)], self._latest_record
        if latest is None or (latest.visit, latest.head) != (rollout.visit, head):
            self._latest_record = StreamRecord(task, step, rollout.visit, head)
            self._records.append(self._latest_record)
            head_steps /= 2 if latest and latest.visit < rollout.visit else 1
        head_steps[head] += self._rollout_steps

    def _label_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return an agent with a head for each task: the one that has recently acted most in it.

        A task that has not been visited gets the active head. `stream` has the learner's state.
        """
        heads, models = {}, self._stream.add_detector_models(checkpoint)
        for task, steps in zip(self._settings.tasks, self._head_steps, strict=True):
            used = (get_head_name(index) for index in np.argsort(-steps).tolist() if steps[index])
            heads[task] = next(
                (one for one in used if one in checkpoint.specs), self._stream.head_name
            )

        def relabel[Value](by_head: dict[str, Value]) -> dict[str, Value]:
            return {task: by_head[head] for task, head in heads.items() if head in by_head}

        return Checkpoint(
            settings=self._settings,
            specs=self._specs,
            counters=checkpoint.counters,
            agent=select_heads(checkpoint.agent, heads),
            optimiser={},
            statistics={_HEAD_STEPS_KEY: self._head_steps.copy()},
            histograms=relabel(models.histograms),
            dynamics=relabel(models.dynamics),
            reward_scales=relabel(checkpoint.reward_scales),
            stream=self._stream.add_stream_state(checkpoint),
        )
