"""A stored agent in the user's own env loop."""

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike, NDArray

from ugp.config.task_selection import check_task_specs, match_task
from ugp.data.task_inference import TaskBeliefFilter
from ugp.errors import BadInputError
from ugp.sampling.policy import ActionSampler, build_belief_filter
from ugp.storage.checkpoint import Checkpoint
from ugp_envs.atari import RomSpec, get_protocol, resize_screen
from ugp_envs.definitions import define_tasks
from ugp_envs.errors import InvalidEnvOutputError
from ugp_envs.import_guard import IMPORT_GUARD
from ugp_envs.layout import find_mask
from ugp_envs.observations import FlatReader, ImageReader, Info
from ugp_envs.probe import TaskInspection
from ugp_envs.registry import inspect_task, is_built_in
from ugp_envs.seeding import preserve_global_generators
from ugp_envs.spec import FRAME_SHAPE, TaskSpec

_ENVS = [0]


class TrainedAgent:
    """Acts in one env at a time. `task` is the task whose head selected the last action."""

    def __init__(
        self, checkpoint: Checkpoint, seed: int | None = None, untrusted: Sequence[Path] = ()
    ) -> None:
        """Tasks are imported on first use, but never from the directories in `untrusted`."""
        self._checkpoint, self._untrusted = checkpoint.for_inference(), untrusted
        self._sampler = ActionSampler(checkpoint, checkpoint.settings.evaluation_actions)
        self._states = self._sampler.allocate_states(1)
        self._filters: dict[str, TaskBeliefFilter] = {}
        self._rng = np.random.default_rng(seed)
        self._inspections: dict[str, TaskInspection] = {}
        self._frame_stack: np.ndarray | None = None
        self.tasks = tuple(checkpoint.specs)
        self.task: str | None = None

    def reset(self, *, keep_belief: bool = False) -> None:
        """Clear the frame stack, the memory and the task belief. Call it when an episode ends.

        With `keep_belief`, the next `act` takes the reward that ended the episode.
        """
        self._frame_stack = self.task = None
        for belief_filter in self._filters.values():
            (belief_filter.end_episodes if keep_belief else belief_filter.reset)(_ENVS)

    def act(
        self,
        observation: Any,
        task: str | None = None,
        *,
        reward: float | None = None,
        info: Info = None,
    ) -> Any:
        """Sample an action for one env observation. Without `task`, the agent infers it.

        `reward` is that of the previous action, and tells apart tasks that differ only in rewards.
        `info` is needed if the env reports its action mask there.
        """
        if not (reward is None or (isinstance(reward, numbers.Real) and math.isfinite(reward))):
            raise BadInputError(f"reward must be a finite number, got {reward!r:.80}")
        tasks = self.tasks if task is None else (self._match_task(task),)
        (self.task, stack), previous = (
            self._read_observation(observation, info, tasks),
            self._frame_stack,
        )
        if previous is not None and (previous.shape, previous.dtype) != (stack.shape, stack.dtype):
            previous, task = None, self.task
            self.reset()
            self.task = task
        if previous is None:
            self._states = self._sampler.allocate_states(1)
        stack[:-1] = stack[-1] if previous is None else previous[1:]
        self._frame_stack = stack
        if belief_filter := self._get_filter(self.task) if len(tasks) > 1 else None:
            rewards = np.array([np.nan if reward is None else reward], np.float32)
            (self.task,) = belief_filter.update(stack[-1:], rewards, _ENVS)
        noise = self._rng.random((1, *self._checkpoint.specs[self.task].action_shape))
        actions, self._states = self._sampler.sample(stack[None], self._states, self.task, noise)
        if belief_filter:
            belief_filter.record_actions(actions, _ENVS)
        return self._get_inspection(self.task).convert_action(actions.tolist()[0])

    def probabilities(self, states: ArrayLike, task: str | None = None) -> NDArray[np.float32]:
        """Return the policy [N, actions] for `states`, as the exports take them."""
        if task is None and len(self.tasks) > 1:
            raise BadInputError(f"name one of the agent's tasks: {', '.join(self.tasks)}")
        task = self._match_task(task or self.tasks[0])
        spec, states = self._checkpoint.specs[task], np.asarray(states)
        if spec.is_continuous or self._checkpoint.settings.state_size:
            raise BadInputError("probabilities needs discrete actions and no core; use act")
        shape = spec.state_shape
        if states.shape[1:] != shape or not (spec.vector_size or states.dtype == np.uint8):
            raise BadInputError(
                f"the states of {task} are {spec.dtype.__name__} {['N', *shape]}, "
                f"not {states.dtype} {list(states.shape)}"
            )
        dtype = np.float32 if spec.vector_size else np.uint8
        batch = np.array(states, dtype, order="C").reshape(-1, *spec.observation_shape)
        memory = self._sampler.allocate_states(len(batch))
        policy, _ = self._sampler.predictors[task].compute_policy(batch, memory)
        return policy.get_probabilities()[0].numpy()

    def _get_filter(self, task: str) -> TaskBeliefFilter:
        if task not in self._filters:
            with self._open_tasks(), preserve_global_generators():
                own_spec = self._checkpoint.specs[task].unpadded
                self._filters[task] = build_belief_filter(
                    self._checkpoint,
                    lambda spec: own_spec.has_same_observations(spec.unpadded),
                    len(_ENVS),
                )
        return self._filters[task]

    @contextmanager
    def _open_tasks(self) -> Iterator[None]:
        """Restore this agent's task definitions, which a later call may have replaced."""
        define_tasks(self._checkpoint.settings.define)
        with IMPORT_GUARD.block(self._untrusted):
            yield

    def _match_task(self, name: str) -> str:
        if name in self.tasks:
            return name
        with self._open_tasks():
            return match_task(name, self.tasks)

    def _read_observation(
        self, observation: Any, info: Info, tasks: Sequence[str]
    ) -> tuple[str, np.ndarray]:
        """Return the first task that fits, and a frame stack that ends in `observation`."""
        for task in sorted(tasks, key=lambda task: self._get_inspection(task).reader is None):
            stack = (spec := self._checkpoint.specs[task]).allocate_observations()
            with suppress(InvalidEnvOutputError):
                self._write_frame(
                    observation, info, task, stack[-1, : spec.unpadded.vector_size or None]
                )
                if stack.dtype != np.uint8 and not np.isfinite(stack).all():
                    raise BadInputError(f"the observation of {task} has NaN or infinity")
                if self._checkpoint.specs[task].has_mask and find_mask(observation, info) is None:
                    raise BadInputError(f"{task} has action masks: pass info=info to act")
                return task, stack
        is_array = isinstance(observation, np.ndarray)
        shown = f"{observation.dtype} {list(observation.shape)}" if is_array else repr(observation)
        raise BadInputError(f"{shown:.80} is not an observation of {' or '.join(tasks)}")

    def _write_frame(self, observation: Any, info: Info, task: str, frame: np.ndarray) -> None:
        """A task without a Gymnasium space takes its vector, or one grey or colour uint8 screen."""
        if reader := self._get_inspection(task).reader:
            return reader(observation, frame, info)
        if frame.ndim == 1:
            return _build_vector_reader(len(frame))(observation, frame)
        screen = np.asarray(observation)
        has_channels = screen.ndim == 3 and {screen.shape[0], screen.shape[2]} & {1, 3}
        if screen.dtype != np.uint8 or not (screen.ndim == 2 or has_channels):
            raise InvalidEnvOutputError
        screen_reader = _build_screen_reader(screen.shape)
        protocol = get_protocol(self._checkpoint.settings.protocol_id)
        is_raw_screen = RomSpec.from_task(task) and screen.squeeze().shape != FRAME_SHAPE
        if is_raw_screen and protocol.preprocessing != "max-pool":
            return resize_screen(screen_reader.convert_to_grey(screen), protocol, frame)
        return screen_reader(screen, frame)

    def _get_inspection(self, task: str) -> TaskInspection:
        if task not in self._inspections:
            spec = self._checkpoint.specs[task]
            with self._open_tasks():
                check_task_specs({task: spec})
                inspection = None if is_built_in(task) else inspect_task(task, spec)
            self._inspections[task] = inspection or TaskInspection(spec=spec.unpadded).pad_to(spec)
        return self._inspections[task]


@functools.lru_cache(maxsize=16)
def _build_vector_reader(size: int) -> FlatReader:
    return FlatReader(Box(-np.inf, np.inf, (size,)), TaskSpec(1))


@functools.lru_cache(maxsize=16)
def _build_screen_reader(shape: tuple[int, ...]) -> ImageReader:
    return ImageReader(Box(0, 255, shape, np.uint8), TaskSpec(1))
