"""The actor: a `RolloutCollector` in a Ray process."""

import os
from functools import partial
from typing import Any

import numpy as np
import ray

from ugp.config.resource_plan import ResourcePlan
from ugp.config.schema import Settings
from ugp.data.compression import CompressedArray
from ugp.data.messages import Prediction, Weights
from ugp.data.rollout import Rollout
from ugp.runtime.process import prepare_process
from ugp.sampling.collector import RolloutCollector
from ugp.sampling.stream_collector import StreamCollector
from ugp_envs.spec import TaskSpec
from ugp_envs.user_code import CodeBundle


class CentralPredictorProxy:
    """Calls a `PredictorService`, so that the actor holds no model and does not import torch."""

    def __init__(self, service: Any) -> None:
        self._service = service

    def predict(self, observations: np.ndarray, states: np.ndarray) -> Prediction:
        request = CompressedArray.compress(observations)
        table, version = ray.get(self._service.predict.remote(request, states.tobytes()))
        shape = *observations.shape[:2], -1
        return Prediction(np.frombuffer(table, np.float32).reshape(shape), version)

    def load(self, weights: Weights) -> None:
        raise AssertionError("the learner sends weights directly to a central predictor")


class Actor:
    """Collects rollouts of every task of the run."""

    def get_node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def prepare(
        self,
        settings: Settings,
        plan: ResourcePlan,
        known_specs: dict[str, TaskSpec],
        seed: tuple[int, ...],
        predictor: Any,
        code: CodeBundle,
        step: int = 0,
    ) -> dict[str, TaskSpec]:
        """Construct the envs, and return their specs.

        `predictor` is a central predictor's handle, a shared one's address, or None.
        A stream is at `step`.
        """
        prepare_process(code)
        is_central = predictor is not None and not isinstance(predictor, str)
        predictor = CentralPredictorProxy(predictor) if is_central else predictor
        build_collector = (
            partial(StreamCollector, step=step) if settings.is_stream else RolloutCollector
        )
        self._collector = build_collector(
            settings, plan, seed, known_specs=known_specs, predictor=predictor
        )
        # On an oversubscribed node, the learner and the predictors take priority.
        os.nice(10)
        return self._collector.get_specs()

    def collect(self, weights: Weights | None, *step: int) -> Rollout:
        """A stream's actor also gets the rollout's first step."""
        return self._collector.collect(weights, *step)

    def close(self) -> None:
        self._collector.close()
