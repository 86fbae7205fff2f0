"""A model of how a task responds to actions, which tells apart tasks that look alike."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from ugp.data.messages import Arrays
from ugp.data.task_models import motion, outcomes
from ugp.data.task_models.regression import Regression, Samples, extract_samples
from ugp.data.transitions import Transitions
from ugp_envs.spec import TaskSpec

ERROR_FACTOR = 4  # a change of policy can raise the error of a regression by this much
_CONTRADICTION_NATS = 3.0
_MIN_MOTION_STEPS = 2048
_MIN_PREDICTED_FRACTION = 0.25


class Events(NamedTuple):
    """What the models of all tasks with one spec need of M transitions."""

    outcomes: outcomes.OutcomeEvents
    motion: motion.MotionEvents | None  # for images
    samples: Sequence[Samples]  # for vectors

    @classmethod
    def extract(cls, transitions: Transitions, spec: TaskSpec) -> "Events":
        return cls(
            outcomes.extract_outcomes(transitions),
            None if spec.vector_size else motion.extract_motion(transitions),
            extract_samples(transitions, spec) if spec.is_vector else (),
        )

    @property
    def row_count(self) -> int:
        return self.outcomes.is_valid.shape[1]


class DynamicsModel:
    """The keys of `state` are checkpoint keys. Its arrays are modified in place."""

    def __init__(self, spec: TaskSpec, stored: Arrays | None = None) -> None:
        self.state: Arrays = {
            "steps": np.zeros(2, np.int64),  # all, and those whose next frame was predicted
            "outcomes": outcomes.allocate_outcome_counts(),
        }
        if not spec.vector_size:
            self.state["motion"] = np.zeros(motion.FEATURE_COUNT, np.int64)
        frames, actions = (
            spec.allocate_observations(1)[:, 0],
            np.zeros((1, *spec.action_shape), int),
        )
        example = Transitions(frames, frames, actions, np.zeros(1), frames, np.zeros(1, np.bool_))
        self.regressions = [Regression(one) for one in Events.extract(example, spec).samples]
        for index, regression in enumerate(self.regressions):
            self.state |= {f"{key}_{index}": array for key, array in regression.state.items()}
        for key, array in self.state.items() if stored else ():
            array[:] = stored[key]  # type: ignore[index]

    @property
    def step_count(self) -> int:
        return int(self.state["steps"][0])

    def get_motion_rates(self) -> np.ndarray:
        return self.state["motion"] / max(1, self.step_count)

    def find_contradictions(self, events: Events, *, is_gated: bool = True) -> np.ndarray:
        """`is_gated` omits the contexts of a task whose frames seldom recur: they hide state."""
        contradictions = outcomes.find_contradictions(self.state["outcomes"], events.outcomes)
        if is_gated and self.state["steps"][1] < _MIN_PREDICTED_FRACTION * self.step_count:
            contradictions[:-1] = np.nan
        return contradictions

    def add_events(self, events: Events) -> None:
        next_frames, signs, _ = outcomes.find_contradictions(
            self.state["outcomes"], events.outcomes
        )
        is_predicted = np.where(events.outcomes.is_valid[0], next_frames == 0, signs == 0)
        self.state["steps"] += events.row_count, is_predicted.sum()
        outcomes.count_outcomes(self.state["outcomes"], events.outcomes)
        if events.motion:
            np.add.at(self.state["motion"], events.motion.features, 1)
        for regression, samples in zip(self.regressions, events.samples, strict=True):
            regression.add_samples(samples)


def compute_evidence(
    models: Sequence[DynamicsModel], events: Events, min_motion_steps: int = _MIN_MOTION_STEPS
) -> np.ndarray:
    """Return log-likelihoods [models, M], up to a constant for each transition.

    Where a model cannot judge a term, it gets the mean of those that can, or half of their
    contradictions.
    """
    contradictions = np.array([model.find_contradictions(events) for model in models])
    terms = [-_CONTRADICTION_NATS * _fill_unknown(contradictions, 0.5)]
    is_ready = np.array([model.step_count >= min_motion_steps for model in models])
    if events.motion and is_ready.any():
        rates = [model.get_motion_rates() for model in compress(models, is_ready)]
        terms.append(term := np.full((len(models), 1, events.row_count), np.nan))
        term[is_ready, 0] = motion.compute_motion_evidence(rates, events.motion, events.row_count)
    for index, samples in enumerate(events.samples):
        terms.append(term := np.full((len(models), *samples.targets.T.shape), np.nan))
        for k, regression in enumerate(model.regressions[index] for model in models):
            if regression.is_ready:  # an error within the usual range is no evidence
                limits = ERROR_FACTOR * regression.get_typical_errors()
                term[k] = -np.log((regression.compute_errors(samples)[0] / limits).clip(min=1)).T
    return _fill_unknown(np.concatenate(terms, 1), 1).sum(1)


def _fill_unknown(table: np.ndarray, factor: float) -> np.ndarray:
    """Replace NaN in `table` [models, ...] by `factor` times the mean of the other models."""
    is_known = ~np.isnan(table)
    return np.where(is_known, table, factor * np.nansum(table, 0) / is_known.sum(0).clip(min=1))
