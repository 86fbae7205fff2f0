"""The learner: rollouts in, weights out. Every objective and retention method uses this loop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.continual.context import TrainingContext
from ugp.continual.registry import build_plugin
from ugp.data.messages import Weights
from ugp.data.replay_buffer import ReplayBuffer
from ugp.data.reservoir import CompressedReservoir, Quota
from ugp.data.rollout import DecompressedRollout, Rollout
from ugp.data.samplers import build_sampler
from ugp.errors import DivergedError
from ugp.learning.calibration import CalibrationSampler
from ugp.learning.clock import TrainingClock
from ugp.learning.diagnostics import measure_network
from ugp.learning.meta_step import MetaStep
from ugp.learning.metrics import MetricsAccumulator
from ugp.learning.optimizers import OPTIMIZERS
from ugp.learning.task_statistics import TaskStatistics
from ugp.learning.update_rules import GradientStep, compute_learning_rate
from ugp.models.agent import Observations, load_arrays, to_arrays
from ugp.objectives.registry import build_agent, load_objective_class
from ugp.storage.checkpoint import Checkpoint, Counters
from ugp.storage.records import LearnerReport
from ugp_envs.spec import TaskSpec

_DIAGNOSTICS_INTERVAL = 200  # updates


class Learner:
    """Connects the agent, the replay buffer and the update rule, and owns the run's counters."""

    def __init__(
        self,
        settings: Settings,
        plan: ResourcePlan,
        specs: Mapping[str, TaskSpec],
        resumed: Checkpoint | None = None,
        source: Checkpoint | None = None,
        *,
        scales_rewards: bool = True,
    ) -> None:
        """A new run that continues `source` must call `consolidate` before its first update."""
        torch.set_num_threads(plan.threads)
        torch.manual_seed(settings.seed)
        torch.backends.cudnn.deterministic = settings.synchronous
        self._plan, self._scales_rewards, self.max_lag = plan, scales_rewards, plan.max_lag
        self._origin = resumed.origin if resumed else source.to_origin() if source else None
        self.counters = replace(resumed.counters) if resumed else Counters()
        self._rng = np.random.default_rng([settings.seed, self.counters.steps])
        self._retention_rng = self._rng.spawn(1)[0]
        self._build_phase(settings, specs, resumed or source)
        if resumed:
            load_arrays(self._update_rule.state, resumed.optimiser)
        if not self.counters.steps or (resumed and resumed.is_calibrating):
            self._start_calibration(is_resumed=bool(self.counters.steps))
        self._metrics = MetricsAccumulator(self._settings)
        self._clock = TrainingClock(self.counters.seconds)
        old_tasks = [task for task in self.agent.specs if task not in settings.tasks]
        self._evaluation_count = settings.evaluations if settings.has_evaluations(old_tasks) else 0
        self._reported_points = self._count_evaluation_points()
        self._next_diagnostics_update = 0

    def begin_phase(
        self, settings: Settings, specs: Mapping[str, TaskSpec], source: Checkpoint | None
    ) -> None:
        """Continue `source` on other tasks within this run, before a call to `consolidate`.

        The replay buffer starts empty. The change of weights counts as an update.
        """
        self._drop_slots(self._sampler.pending_count)
        del self._buffer, self._update_rule, self._context  # before their successors take memory
        self._origin = source.to_origin() if source else None
        self._build_phase(settings, specs, source)
        load_arrays(self._update_rule.state, source.optimiser if source else {}, strict=False)
        self._start_calibration(is_resumed=False)
        self.counters.updates += 1

    def end_phase(self) -> None:
        with torch.no_grad():
            for plugin in self._plugins:
                plugin.on_phase_end()

    def _build_phase(
        self, settings: Settings, specs: Mapping[str, TaskSpec], previous: Checkpoint | None
    ) -> None:
        plan = self._plan
        self._settings = settings = plan.apply_to(settings)
        specs = {**(previous.specs if previous else {}), **specs}
        self.agent = agent = build_agent(settings, specs, plan.device)
        initial_values = {name: p.detach().clone() for name, p in agent.named_parameters()}
        if previous:
            agent.load_arrays(previous.agent, strict=False)
        for task in settings.tasks:
            agent.set_trunk_mask(task, {})
        old_tasks = [task for task in specs if task not in settings.tasks]
        for task in () if agent.has_shared_head else old_tasks:
            agent.get_heads(task).requires_grad_(False)

        self.objective = load_objective_class(settings.loss)(agent, settings).to(plan.device)
        optimizer_class, plugin_rng = OPTIMIZERS[settings.optimiser], self._rng.spawn(1)[0]
        self._context = context = TrainingContext(
            self.objective, initial_values, self.counters, plugin_rng, optimizer_class
        )
        if previous:
            load_arrays(self.objective.state_dict(), previous.objective, strict=False)
        self.retention = build_plugin("retention", context, old_tasks, previous)
        self.plasticity = build_plugin("plasticity", context, old_tasks, previous)
        self._plugins = self.plasticity, self.retention  # so that the latter's constraints hold
        context.loss_hooks += [plugin.loss for plugin in self._plugins]

        trained_specs = {task: specs[task] for task in settings.tasks}
        self._sampler = build_sampler(settings, plan.envs_per_task)
        capacity = self._sampler.capacity
        self._buffer = ReplayBuffer(settings, [*trained_specs.values()], capacity, plan.device)
        self._visit_counts = self._buffer.visits.state if self._buffer.visits else {}
        if previous:
            load_arrays(self._visit_counts, previous.statistics, strict=False)
        rule_class = GradientStep if settings.update_rule == "gradient" else MetaStep
        self._update_rule = rule_class(context, self._plugins, self._buffer.gather_batch)
        self._statistics = TaskStatistics(
            trained_specs, settings.discount, previous, scales_rewards=self._scales_rewards
        )
        self._calibration: CalibrationSampler | None = None

    def _start_calibration(self, *, is_resumed: bool) -> None:
        if self._allows_calibration():
            env_count = self._plan.count_envs(self._settings)
            self._calibration = CalibrationSampler(
                env_count, self.counters.steps, is_resumed=is_resumed
            )

    @property
    def dropped_steps(self) -> int:
        """The steps since construction that were collected and will not be trained on."""
        return self._metrics.dropped_steps

    @property
    def finished(self) -> bool:
        return self._settings.is_exhausted(self.counters)

    @property
    def is_at_evaluation_point(self) -> bool:
        """Whether the run has finished, or reached an evaluation point since the last report."""
        return self.finished or self._count_evaluation_points() > self._reported_points

    def get_recall_quotas(self) -> dict[str, Quota]:
        """Return the observations of old tasks that `consolidate` needs."""
        return self.retention.wanted()

    def consolidate(self, recalled: Mapping[str, CompressedReservoir]) -> None:
        with self.agent.use_evaluation_mode():
            self.retention.consolidate(recalled, self._retention_rng)
            self.plasticity.consolidate({}, self._retention_rng)

    def resume_clock(self) -> None:
        """Start charging wall time to `counters.seconds`. The clock is paused at first."""
        self._clock.resume()

    def pause_clock(self) -> None:
        self._clock.pause()

    def prepare_batch(self) -> bool:
        """Drop the segments more than `max_lag` updates old. Return whether `update` can run."""
        self._drop_slots(self._sampler.drop_stale_slots(self.counters.updates - self.max_lag))
        return self._sampler.has_batch

    def drop_steps(self, count: int) -> None:
        self._metrics.dropped_steps += count

    def add_rollout(self, rollout: Rollout) -> None:
        self.store_rollout(self.prepare_rollout(rollout))

    def prepare_rollout(
        self, rollout: Rollout, frames: np.ndarray | None = None
    ) -> DecompressedRollout:
        """Decompress `rollout` and count it in the statistics. One other thread may call this."""
        frames = rollout.frames.decompress() if frames is None else frames
        self._statistics.add_rollout(rollout, frames)
        return DecompressedRollout(rollout, frames)

    def store_rollout(self, prepared: DecompressedRollout) -> None:
        """There is room for a rollout only after `prepare_batch` has returned false."""
        rollout, host_frames = prepared
        frames = torch.from_numpy(host_frames).to(self._plan.device)
        self._calibrate_normalizer(frames)
        slots = self._sampler.allocate_slots(rollout.actions.shape[1], rollout.version)
        self._buffer.write(slots, rollout, frames, host_frames)
        self._metrics.add_rollout(rollout)

    def update(self) -> None:
        """Train on one batch, after `prepare_batch` has returned true."""
        counters = self.counters
        slots, mean_version = self._sampler.sample_slots(self._rng)
        learning_rate = compute_learning_rate(self._settings, counters)
        self.record_scalar("system/policy_lag", counters.updates - mean_version)
        self.record_scalar("system/learning_rate", learning_rate)
        divisors = self._statistics.get_reward_divisors()
        bounds = self._statistics.get_reward_bounds()
        self._buffer.select_batch(slots, divisors, bounds, self._compute_final_values)
        for plugin in self._plugins:
            plugin.draw(self._retention_rng)
        self._update_rule.apply(learning_rate)
        counters.updates += 1
        counters.steps += self._settings.new_step_count
        counters.seconds = self._clock.read_seconds()
        counters.episodes += self._metrics.record_episodes(counters)
        with torch.no_grad():
            for plugin in self._plugins:
                plugin.after_update()
        if self.finished:
            self.end_phase()

    def record_scalar(self, tag: str, value: float) -> None:
        """Record a value. The next report has the mean of each tag."""
        self._metrics.record_scalar(tag, value)

    def get_acting_state(self) -> dict[str, torch.Tensor]:
        """Return the live tensors that a predictor needs."""
        return self.agent.state_dict()

    def get_weights(self) -> Weights:
        """A trunk that computes in bfloat16 is sent in bfloat16, which halves its size."""
        agent = self.agent
        tensors, names = agent.state_dict(), tuple[str, ...]()
        if agent.uses_autocast and not agent.trunk.is_custom:
            names = tuple(name for name, _ in agent.trunk.named_parameters("trunk"))
            tensors |= {name: tensors[name].bfloat16().view(torch.int16) for name in names}
        return Weights(to_arrays(tensors), self.counters.updates, names)

    def create_checkpoint(self) -> Checkpoint:
        return Checkpoint(
            settings=self._settings,
            specs=self.agent.specs,
            counters=replace(self.counters),
            agent=self._require_finite(self.agent.get_arrays()),
            optimiser=self._require_finite(to_arrays(self._update_rule.state)),
            objective=self._require_finite(to_arrays(self.objective.state_dict())),
            retention=self._require_finite(self.retention.state()),
            plasticity=self._require_finite(self.plasticity.state()),
            statistics=self._statistics.copy_arrays() | to_arrays(self._visit_counts),
            reward_scales=dict(self._statistics.reward_scales),
            origin=self._origin,
            is_calibrating=bool(self._calibration and not self._calibration.is_complete),
        ).with_task_models(self._statistics.copy_models())

    def take_report(self, *, checkpoint: bool) -> LearnerReport:
        """Return and clear what has accumulated since the previous report."""
        scalars = self._metrics.take_scalars()
        if losses := self._require_finite(self._update_rule.take_losses()):
            scalars |= losses | self.retention.scalars() | self.plasticity.scalars()
            if self.finished or self.counters.updates >= self._next_diagnostics_update:
                scalars |= measure_network(self._context)
                self._next_diagnostics_update = self.counters.updates + _DIAGNOSTICS_INTERVAL
        report = LearnerReport(
            counters=replace(self.counters),
            episodes=self._metrics.take_episodes(),
            episode_info=self._metrics.take_episode_info(),
            env_errors=self._metrics.take_env_errors(),
            scalars=scalars,
            finished=self.finished,
            is_evaluation_point=self.is_at_evaluation_point,
            checkpoint=self.create_checkpoint() if checkpoint else None,
        )
        self._reported_points = self._count_evaluation_points()
        return report

    @torch.no_grad()
    def _compute_final_values(self, observations: Observations, task: str) -> torch.Tensor:
        with self.agent.use_evaluation_mode():
            return self.objective.compute_final_values(observations, task)

    def _drop_slots(self, count: int) -> None:
        self.drop_steps(count * len(self._settings.tasks) * self._settings.rollout_length)

    def _count_evaluation_points(self) -> int:
        return int(self._settings.compute_progress(self.counters) * self._evaluation_count)

    def _allows_calibration(self) -> bool:
        """A shared head keeps its first phase's moments, and no game's background."""
        is_flat = bool(self.agent.get_batch_spec(self._settings.tasks).vector_size)
        is_fixed = self.agent.has_shared_head and bool(self._origin or not is_flat)
        return self._settings.layers == "modern" and not is_fixed

    def _calibrate_normalizer(self, frames: torch.Tensor) -> None:
        if self._calibration is None:
            return
        samples = self._calibration.add_frames(frames, self.counters.steps)
        for k, task in enumerate(self._settings.tasks):
            # A task from an earlier phase keeps the calibration that it was trained with.
            if samples is not None and not (self._origin and task in self._origin.tasks):
                padded = self.agent.get_batch_spec(self._settings.tasks)
                self.agent.calibrate(task, self.agent.specs[task].unpad_frames(samples[k], padded))

    def _require_finite(self, values: dict[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            if not np.isfinite(value).all():
                raise DivergedError(f"{name} is not finite at step {self.counters.steps:,}")
        return values
