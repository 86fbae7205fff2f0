"""The learner of a stream. It is given no task name, task count or schedule."""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.config.streams import get_head_name
from ugp.continual.registry import needs_observations
from ugp.data.rollout import DecompressedRollout, Rollout
from ugp.data.task_router import Routing, TaskRouter
from ugp.learning.learner import Learner
from ugp.learning.recall_store import RecallStore
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.spec import TaskSpec


class StreamLearner:
    """Trains one head at a time. A change of head begins a new phase of `learner`.

    `requested_head` is set by the change detector or, if `max_heads` is None, by the caller.
    """

    def __init__(
        self,
        settings: Settings,
        plan: ResourcePlan,
        spec: TaskSpec,
        resumed: Checkpoint | None,
        *,
        max_heads: int | None,
        scales_rewards: bool,
    ) -> None:
        """`settings` are from `hide_schedule`, and `resumed` from `create_checkpoint`."""
        self._settings, self._spec = settings, spec
        self.head = int(resumed.statistics["head"][0]) if resumed else 0
        self.learner = Learner(
            self._get_phase_settings(),
            plan,
            {self.head_name: spec},
            resumed,
            scales_rewards=scales_rewards,
        )
        self._router = self._recall = None
        if max_heads and max_heads > 1:
            self._router = TaskRouter(spec, plan.actors, plan.envs_per_task, max_heads)
        if max_heads != 1 and needs_observations(settings.retention):
            rng = np.random.default_rng([settings.seed, self.learner.counters.steps, 1])
            self._recall = RecallStore(settings, spec, rng)
        if resumed and self._router:
            self._router.load_arrays(resumed.statistics)
        if resumed and self._recall:
            self._recall.load_arrays(resumed.statistics)
        self.requested_head = self._router.active if self._router else self.head
        self._backlog: deque[DecompressedRollout] = deque()
        # The state that this phase began from, which has every head's part of the objective.
        self._source, self._source_head = resumed or self.learner.create_checkpoint(), self.head
        # The first weight version of each change of head, with that head.
        self.head_changes = [(self.learner.counters.updates, self.head)]

    @property
    def head_name(self) -> str:
        return get_head_name(self.head)

    @property
    def required_version(self) -> float:
        """The first weight version that acts with `requested_head`, or infinity if none does."""
        version, head = self.head_changes[-1]
        return version if head == self.requested_head else math.inf

    def set_actor_count(self, count: int) -> None:
        if self._router:
            self._router.set_actor_count(count)

    def prepare_rollout(self, rollout: Rollout) -> Routing:
        """Infer the task of `rollout`. One other thread may call this."""
        prepared = DecompressedRollout(rollout, rollout.frames.decompress())
        if rollout.version < self.required_version:
            return Routing([], [prepared])
        if self._router is None:
            return Routing([prepared], [])
        routing = self._router.route(prepared)
        self.requested_head = self._router.active
        return routing

    def store_rollout(self, routing: Routing) -> None:
        self._backlog += routing.accepted
        for rollout, _ in routing.rejected:
            self.learner.drop_steps(rollout.rewards.size)

    def prepare_batch(self) -> bool:
        """Change to `requested_head`, and return whether `learner.update` can run."""
        if (head := self.requested_head) != self.head:
            self._begin_phase(head)
        learner = self.learner
        while not (has_batch := learner.prepare_batch()) and self._backlog:
            rollout, frames = prepared = self._backlog.popleft()
            if rollout.version < self.head_changes[-1][0]:
                learner.drop_steps(rollout.rewards.size)
                continue
            learner.store_rollout(learner.prepare_rollout(rollout, frames))
            if self._recall:
                self._recall.add_rollout(self.head_name, prepared, learner.counters.steps)
        return has_batch

    def add_stream_state(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return a checkpoint of `learner` with the beliefs, and the state of the idle heads."""
        head = self.head
        if not self._has_updated():  # then a resumed run begins this phase again
            checkpoint = replace(self._source, counters=checkpoint.counters)
            head = self._source_head
        statistics = checkpoint.statistics | {"head": np.array([head])}
        statistics = {k: v for k, v in statistics.items() if not k.startswith("recall/")}
        statistics |= self._recall.get_arrays() if self._recall else {}
        statistics |= self._router.copy_arrays() if self._router else {}
        objective = self._source.objective | checkpoint.objective
        return replace(checkpoint, statistics=statistics, objective=objective)

    def add_detector_models(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return `checkpoint` with the detector's task models, which have seen every step."""
        models = enumerate(self._router.copy_models() if self._router else [])
        named = {get_head_name(i): one for i, one in models if one.dynamics.step_count}
        return checkpoint.with_task_models(named)

    def _get_phase_settings(self) -> Settings:
        return self._settings.model_copy(update={"tasks": (self.head_name,)})

    def _has_updated(self) -> bool:
        return self.learner.counters.updates > self.head_changes[-1][0]

    def _begin_phase(self, head: int) -> None:
        """A phase without an update leaves no trace, so every old head has been trained."""
        learner = self.learner
        if self._has_updated():
            learner.end_phase()
            latest = learner.create_checkpoint()
            self._source = replace(latest, objective=self._source.objective | latest.objective)
            self._source_head = self.head
        self.head = head
        source = self._source if self._source.counters.updates else None
        learner.begin_phase(self._get_phase_settings(), {self.head_name: self._spec}, source)
        recall, quotas = self._recall, learner.get_recall_quotas()
        learner.consolidate({k: recall.sample(k, quotas[k]) for k in quotas} if recall else {})
        self.head_changes.append((learner.counters.updates, head))
