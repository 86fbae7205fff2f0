"""Detecting from a stream's rollouts that its task has changed, and to which task.

Each test is a CUSUM (Page, 1954) over segments. A change of task affects all envs at once, which
tells it from a new level or an improving policy. Time is counted in rounds, of 16 steps of every
env. This module does not import torch.
"""

import numpy as np

from ugp.data.messages import Arrays
from ugp.data.task_inference import TaskModel
from ugp.data.task_models.dynamics import ERROR_FACTOR, Events, compute_evidence
from ugp.data.task_models.motion import FEATURE_COUNT
from ugp.data.task_models.regression import measure_local_errors
from ugp.data.transitions import Transitions
from ugp_envs.spec import TaskSpec

_ROUND_LENGTH = 16
_HISTOGRAM_STRIDE = 8  # in transitions
_MIN_ENV_COUNT = 8  # with fewer envs, a round still has this many segments
# The rounds of evidence that raise an alarm. Appearance needs a number of segments instead.
_DYNAMICS_ROUNDS, _MOTION_ROUNDS, _RECOGNITION_ROUNDS, _APPEARANCE_SEGMENTS = 2.5, 8, 5, 12
# The rounds that a model must have seen before a test applies to it.
_WARM_UP_ROUNDS, _MOTION_WARM_UP_ROUNDS = 8, 64
_ANOMALY_FACTOR = 2  # over the highest surprise that has lasted
_MIN_NOVELTY, _NOVELTY_DECAY = 0.03, 0.9  # of the fraction of pixels; the decay is per round
_MIN_CONTRADICTIONS, _MIN_FRAME_CONTRADICTIONS = 0.25, 0.08  # of the familiar transitions
_NOVEL_DISTANCE, _MIN_DISTANT_FRACTION = 1e4, 0.9  # for vectors
_RARE_MOTION_RATE, _RECENT_ROUNDS = 1e-3, 24
_MAX_MOTION_RATE = 30  # features per step; above it, the scene moves with the player's actions
_PRESENT_NATS, _ABSENT_NATS = 2.5, -0.27  # log-likelihood ratios of frequencies 0.25 and 0.02
_SATURATION_NATS, _RECOGNITION_DRIFT, _UNTESTED_DRIFT = 2.0, 0.15, 0.05
_MAX_QUICK_SWITCHES = 2
_FAST_RECOGNITION_FACTOR = 12  # for a segment that is anomalous under the active task alone
_SUSPICION, _REFUTATION = 0.06, 0.6  # fractions of a threshold


class _TaskMonitor:
    """A task's model, and the tests of whether new segments contradict it."""

    def __init__(self, model: TaskModel, round_steps: int) -> None:
        self.model, self.round_steps = model, round_steps
        # The tests are of appearance, next frames, rewards, and each target of a regression.
        size = 3 + sum(regression.target_count for regression in model.dynamics.regressions)
        self.state: Arrays = {
            "records": np.zeros(size),
            "latest": np.zeros((3, size)),  # the surprises of the last three rounds
            "recent_motion": np.zeros(0 if model.spec.vector_size else FEATURE_COUNT),
        }
        self._sums, self._motion_sums = np.zeros(size), np.zeros_like(self.state["recent_motion"])

    @property
    def round_count(self) -> float:
        return self.model.dynamics.step_count / self.round_steps

    @property
    def alarm_level(self) -> float:
        """The highest CUSUM, as a fraction of its threshold."""
        return max(self._sums.max(), self._motion_sums.max(initial=0))

    def reset_tests(self) -> None:
        self._sums[:], self._motion_sums[:] = 0, 0

    def run_tests(self, transitions: Transitions, events: Events, env_count: int) -> np.ndarray:
        """Advance the CUSUMs, and return which tests find an anomaly, as [segments, tests]."""
        if self.round_count < _WARM_UP_ROUNDS:
            return np.zeros((env_count, len(self._sums)), np.bool_)
        surprises = self._measure_surprises(transitions, events, env_count)
        is_anomalous = surprises > self._compute_limits()
        if events.samples and is_anomalous[:, 3:-1].any():
            # Other dynamics can be fitted anew. The same ones in a more nonlinear region cannot.
            local_errors = measure_local_errors(events.samples[0])
            is_anomalous[:, 3:-1] &= surprises[:, 3:-1] > ERROR_FACTOR * local_errors
        votes = np.where(np.isnan(surprises), -_UNTESTED_DRIFT, 2.0 * is_anomalous - 1).mean(0)
        rounds = events.row_count / self.round_steps
        weights = np.full(len(votes), rounds / _DYNAMICS_ROUNDS)
        if not self.model.spec.is_vector:
            weights[0] = events.row_count / (_ROUND_LENGTH * _APPEARANCE_SEGMENTS)
        self._sums += votes * weights
        if events.motion and self.round_count >= _MOTION_WARM_UP_ROUNDS:
            length = events.row_count // env_count
            is_present = np.zeros((env_count, FEATURE_COUNT), np.bool_)
            is_present[events.motion.rows // length, events.motion.features] = True
            frequencies = is_present.mean(0) * _ROUND_LENGTH / length
            nats = (_ABSENT_NATS + frequencies * (_PRESENT_NATS - _ABSENT_NATS)).clip(max=1)
            rates = self.model.dynamics.get_motion_rates()
            is_common = np.maximum(rates, self.state["recent_motion"]) > _RARE_MOTION_RATE
            self._motion_sums += nats * rounds / _MOTION_ROUNDS
            self._motion_sums[is_common | (rates.sum() > _MAX_MOTION_RATE)] = 0
        for sums in (self._sums, self._motion_sums):
            sums.clip(0, 1, sums)
        return is_anomalous

    def add_minority_scene(self, transitions: Transitions, is_novel: np.ndarray) -> None:
        """Add to the histogram the segments that look novel, if most other segments do not.

        Such a scene belongs to this task. While rollouts are held back for another test, it could
        otherwise reach all envs before the model has seen it.
        """
        if not self.model.spec.is_vector and not self._sums[0] and 0 < is_novel.mean() < 0.5:
            rows = np.flatnonzero(is_novel.repeat(len(transitions.after) // len(is_novel)))
            rows = rows[::_HISTOGRAM_STRIDE]
            self.model.histogram.observe(Transitions(*(field[rows] for field in transitions)))

    def add_segments(self, transitions: Transitions, events: Events, env_count: int) -> None:
        """Add segments of this task to its model, and to what the tests take to be normal."""
        records, latest, recent_motion = self.state.values()
        rounds, previous_round = events.row_count / self.round_steps, int(self.round_count)
        if self.round_count >= _WARM_UP_ROUNDS / 2:
            # Not gated, so that a test that begins to apply already has its record.
            surprises = self._measure_surprises(transitions, events, env_count, is_gated=False)
            np.maximum(latest[0], np.quantile(np.nan_to_num(surprises), 0.75, 0), out=latest[0])
        if events.motion:
            rates = np.bincount(events.motion.features, None, FEATURE_COUNT) / events.row_count
            recent_motion += (rates - recent_motion) * min(1, rounds / _RECENT_ROUNDS)
        sampled = Transitions(*(field[::_HISTOGRAM_STRIDE] for field in transitions))
        self.model.histogram.observe(sampled)
        self.model.dynamics.add_events(events)
        if int(self.round_count) > previous_round:
            records[0] *= _NOVELTY_DECAY
            np.maximum(records, latest.min(0), out=records)
            latest[1:], latest[0] = latest[:-1].copy(), 0

    def _compute_limits(self) -> np.ndarray:
        """Return the surprise of each test above which a segment is anomalous."""
        limits = _ANOMALY_FACTOR * self.state["records"]
        # A young model has yet to see every outcome of a stochastic transition.
        frame_margin = _MIN_CONTRADICTIONS * min(1, 1.5 * _WARM_UP_ROUNDS / self.round_count)
        limits[:3] += (
            _MIN_NOVELTY,
            max(frame_margin, _MIN_FRAME_CONTRADICTIONS),
            _MIN_CONTRADICTIONS,
        )
        if self.model.spec.is_vector:
            regressions = self.model.dynamics.regressions
            typical_errors = np.concatenate([one.get_typical_errors() for one in regressions])
            limits[0] = _MIN_DISTANT_FRACTION
            limits[3:] = limits[3:].clip(min=_ANOMALY_FACTOR * typical_errors)
            limits[3:-1] *= ERROR_FACTOR / _ANOMALY_FACTOR
            # A reward model is contradicted once it is worse than the mean reward.
            limits[-1:] = limits[-1:].clip(min=regressions[1].get_target_stds())
        return limits

    def _measure_surprises(
        self, transitions: Transitions, events: Events, env_count: int, *, is_gated: bool = True
    ) -> np.ndarray:
        """Return [segments, tests], which is NaN where a segment has nothing to test."""

        def average_segments(values: np.ndarray) -> np.ndarray:
            values = values.reshape(env_count, events.row_count // env_count, -1)
            counts = (~np.isnan(values)).sum(1)
            return np.nansum(values, 1) / np.where(counts, counts, np.nan)

        spec, histogram, dynamics = self.model
        novelty = np.full(env_count, np.nan)
        if not spec.is_vector:
            frames = transitions.after.reshape(env_count, -1, *transitions.after.shape[1:])
            novelty = np.minimum(*(histogram.measure_novelty(frames[:, t]) for t in (0, -1)))
        next_frames, *signs = dynamics.find_contradictions(events, is_gated=is_gated)
        rewards = np.fmax(*signs)
        rewards[(rewards == 0) & (transitions.rewards == 0)] = np.nan  # so that sparse ones count
        columns = [average_segments(next_frames), average_segments(rewards)]
        for regression, samples in zip(dynamics.regressions, events.samples, strict=True):
            errors, distances = regression.compute_errors(samples)
            errors = average_segments(errors)
            columns.append(errors if regression.is_ready else errors * np.nan)
            if regression.is_ready:  # the reward's, which comes last, has seen every frame
                novelty = average_segments(1.0 * (distances > _NOVEL_DISTANCE))
        return np.column_stack([novelty, *columns])


class ChangeDetector:
    """Infers the index of the task, among at most `max_tasks`, from segments of `env_count` envs.

    The caller of `inspect` gives segments to `add_segments` once their task is known.
    """

    def __init__(self, spec: TaskSpec, env_count: int, max_tasks: int) -> None:
        self._spec, self._max_tasks = spec, max_tasks
        self._switch_count = self._steps_since_switch = 0  # since the tests were last at rest
        self.monitors: list[_TaskMonitor] = []
        self.set_env_count(env_count)
        self.active = self.add_task(TaskModel.create_empty(spec))

    @property
    def is_suspicious(self) -> bool:
        """Whether the latest segments may belong to another task than `active`."""
        return max(self.monitors[self.active].alarm_level, self._preferences.max()) > _SUSPICION

    def set_env_count(self, count: int) -> None:
        self.round_steps = _ROUND_LENGTH * max(count, _MIN_ENV_COUNT)
        for monitor in self.monitors:
            monitor.round_steps = self.round_steps

    def add_task(self, model: TaskModel) -> int:
        self.monitors.append(_TaskMonitor(model, self.round_steps))
        self._preferences = np.zeros(len(self.monitors))  # CUSUMs for each task over `active`
        return len(self.monitors) - 1

    def inspect(self, transitions: Transitions, events: Events, env_count: int) -> None:
        """Test the segments of `env_count` envs, which may change `active`."""
        monitors, active = self.monitors, self.active
        if self._switch_count >= _MAX_QUICK_SWITCHES:
            return  # so that training proceeds, however often the tests disagree
        if not self.is_suspicious:
            for monitor in (*monitors[:active], *monitors[active + 1 :]):
                monitor.reset_tests()
        is_anomalous = np.array([one.run_tests(transitions, events, env_count) for one in monitors])
        if len(monitors) > 1:
            self._compare_tasks(events, is_anomalous.any(2))
        if self.is_suspicious:
            monitors[active].add_minority_scene(transitions, is_anomalous[active, :, 0])
        levels = np.array([monitor.alarm_level for monitor in monitors])
        is_preferred = self._preferences >= 1
        # A task that is refuted itself, and still explains the segments better, refutes `active`.
        is_rejected = levels[active] >= 1 or (is_preferred & (levels >= 1)).any()
        is_candidate = (levels <= 2 * _SUSPICION) & (is_preferred | is_rejected)
        if is_candidate.any():
            self._activate(int(np.where(is_candidate, self._preferences - levels, -1).argmax()))
        elif is_rejected and (np.delete(levels, active) >= _REFUTATION).all():
            if len(monitors) < self._max_tasks:
                self._activate(self.add_task(TaskModel.create_empty(self._spec)))
            else:
                self._activate(int(self._preferences.argmax()) if is_preferred.any() else active)

    def add_segments(self, transitions: Transitions, events: Events, env_count: int) -> None:
        self.monitors[self.active].add_segments(transitions, events, env_count)
        self._steps_since_switch += events.row_count
        if self._steps_since_switch >= _WARM_UP_ROUNDS * self.round_steps:
            self._switch_count = 0

    def _compare_tasks(self, events: Events, is_anomalous: np.ndarray) -> None:
        models, active = [monitor.model.dynamics for monitor in self.monitors], self.active
        min_motion_steps = _MOTION_WARM_UP_ROUNDS * self.round_steps
        ratios = np.zeros((len(models), events.row_count))
        for index, model in enumerate(models):
            if index != active:
                pair = compute_evidence([model, models[active]], events, min_motion_steps)
                ratios[index] = pair[0] - pair[1]
        nats = ratios.reshape(*is_anomalous.shape, -1).mean(2) * _ROUND_LENGTH
        votes = (nats / _SATURATION_NATS).clip(-1, 1)
        is_decisive = is_anomalous[active] & ~is_anomalous & (votes == 1)
        is_unanimous = is_decisive.mean(1, keepdims=True) >= 0.75
        votes[is_decisive & is_unanimous] = _FAST_RECOGNITION_FACTOR
        rounds = events.row_count / self.round_steps
        self._preferences += (votes.mean(1) - _RECOGNITION_DRIFT) * rounds / _RECOGNITION_ROUNDS
        self._preferences.clip(0, 2, self._preferences)

    def _activate(self, index: int) -> None:
        self.active, self._preferences[:] = index, 0
        self._switch_count, self._steps_since_switch = self._switch_count + 1, 0
        for monitor in self.monitors:
            monitor.reset_tests()
