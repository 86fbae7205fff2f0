"""The checkpoint format: one safetensors file with JSON metadata. Reading it needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ugp.config.migrations import migrate_settings
from ugp.config.schema import Settings
from ugp.data.messages import Arrays
from ugp.data.task_inference import TaskModel
from ugp.data.task_models.dynamics import DynamicsModel
from ugp.data.task_models.histogram import TaskHistogram
from ugp.errors import BadInputError
from ugp.storage.tensor_file import compute_digest, read_tensor_file, write_tensor_file
from ugp_envs.spec import TaskSpec

FORMAT_VERSION = 9
_PARTS = ("agent", "optimiser", "objective", "retention", "plasticity", "statistics")


@dataclass
class Counters:
    """The progress of a run, over all of its restarts. The field names are stored keys."""

    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Origin:
    """The agent that a run started from. The field names are stored keys."""

    digest: str
    steps: int
    tasks: list[str]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state needed to run an agent or to resume its training."""

    settings: Settings
    specs: dict[str, TaskSpec]
    counters: Counters
    agent: Arrays
    optimiser: Arrays
    objective: Arrays = field(default_factory=dict)
    retention: Arrays = field(default_factory=dict)
    plasticity: Arrays = field(default_factory=dict)
    statistics: Arrays = field(default_factory=dict)
    histograms: dict[str, TaskHistogram] = field(default_factory=dict)
    dynamics: dict[str, Arrays] = field(default_factory=dict)  # `DynamicsModel.state` by task
    reward_scales: dict[str, float] = field(default_factory=dict)
    origin: Origin | None = None
    is_calibrating: bool = False  # whether the normalizers of new tasks are still provisional
    stream: "Checkpoint | None" = None  # of a stream's learner, whose tasks are its heads

    @property
    def old_tasks(self) -> tuple[str, ...]:
        """The tasks that the agent has heads for, but that this run does not train on."""
        return tuple(task for task in self.specs if task not in self.settings.tasks)

    @property
    def finished(self) -> bool:
        return self.settings.is_exhausted(self.counters)

    def to_origin(self) -> Origin:
        return Origin(compute_digest(self.agent), self.counters.steps, list(self.specs))

    def copy_task_models(self) -> dict[str, TaskModel]:
        """Return those of the tasks that have one. Before format 8, their dynamics are empty."""
        specs = {task: self.specs[task] for task in self.histograms}
        return {
            task: TaskModel(
                spec, self.histograms[task].copy(), DynamicsModel(spec, self.dynamics.get(task))
            )
            for task, spec in specs.items()
        }

    def with_task_models(self, models: Mapping[str, TaskModel]) -> "Checkpoint":
        histograms = self.histograms | {task: one.histogram for task, one in models.items()}
        dynamics = self.dynamics | {task: one.dynamics.state for task, one in models.items()}
        return replace(self, histograms=histograms, dynamics=dynamics)

    def for_inference(self, **changes: object) -> "Checkpoint":
        """Return a copy without training state, with `changes` applied to its settings."""
        settings = self.settings.model_copy(update=changes)
        emptied: dict[str, Any] = {part: {} for part in _PARTS if part != "agent"}
        return replace(self, settings=settings, stream=None, **emptied)

    def extend_shared_head(self, tasks: Iterable[str]) -> "Checkpoint":
        """Return a copy whose head, which must be shared, can also act in `tasks`."""
        known, spec = next(iter(self.specs.items()))
        unseen = [task for task in tasks if task not in self.specs]
        agent = self.agent | select_heads(self.agent, dict.fromkeys(unseen, known))
        specs = self.specs | dict.fromkeys(unseen, spec._replace(own_sizes=()))
        return replace(self, specs=specs, agent=agent)

    def save(self, path: Path) -> None:
        write_tensor_file(path, FORMAT_VERSION, *self._serialize())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        run, arrays = read_tensor_file(path, FORMAT_VERSION, "use the one before it")
        if unknown := run["settings"].keys() - Settings.model_fields.keys():
            raise BadInputError(f"checkpoint {path} sets {min(unknown)}, so it needs a newer ugp")
        return cls._deserialize(run, arrays)

    def _serialize(self) -> tuple[dict[str, Any], Arrays]:
        parts = {part: getattr(self, part) for part in _PARTS}
        parts["appearances"] = {task: one.levels for task, one in self.histograms.items()}
        parts["changes"] = {task: one.changes for task, one in self.histograms.items()}
        parts["dynamics"] = {
            f"{name}/{task}": array
            for task, arrays in self.dynamics.items()
            for name, array in arrays.items()
        }
        run = {
            "settings": self.settings.model_dump(),
            "specs": {task: spec._asdict() for task, spec in self.specs.items()},
            "reward_units": self.reward_scales,
            "counters": asdict(self.counters),
            "origin": self.origin and asdict(self.origin),
            "surveying": self.is_calibrating,
        }
        if self.stream:
            run["stream"], parts["stream"] = self.stream._serialize()
        return run, {f"{part}/{k}": array for part in parts for k, array in parts[part].items()}

    @classmethod
    def _deserialize(cls, run: dict[str, Any], arrays: Arrays) -> "Checkpoint":
        parts: dict[str, Arrays] = defaultdict(dict)
        for key, array in arrays.items():
            part, name = key.split("/", 1)
            parts[part][name] = array
        dynamics: dict[str, Arrays] = {}
        for key, array in parts["dynamics"].items():
            name, task = key.split("/", 1)
            dynamics.setdefault(task, {})[name] = array
        return cls(
            settings=Settings(**migrate_settings(run["settings"])),
            specs=_read_specs(run),
            reward_scales=run.get("reward_units", {}),
            counters=Counters(**run["counters"]),
            origin=Origin(**run["origin"]) if run.get("origin") else None,
            is_calibrating=run.get("surveying", False),
            histograms={
                task: TaskHistogram(parts["appearances"][task], changes)
                for task, changes in parts["changes"].items()
            },
            dynamics=dynamics,
            stream=cls._deserialize(run["stream"], parts["stream"]) if "stream" in run else None,
            **{part: parts[part] for part in _PARTS},
        )


def select_heads[Value](state: Mapping[str, Value], sources: Mapping[str, str]) -> dict[str, Value]:
    """Return an agent's `state_dict` whose tasks are the keys of `sources`.

    Each has the heads that the corresponding value has in `state`.
    """
    selected = {name: value for name, value in state.items() if not name.startswith("heads.")}
    for task, source in sources.items():
        old, new = (f"heads.{to_module_key(one)}." for one in (source, task))
        selected |= {new + k.removeprefix(old): v for k, v in state.items() if k.startswith(old)}
    return selected


def to_module_key(task: str) -> str:
    return task.replace(".", "%2E")  # PyTorch reserves the dot as its path separator


def _read_specs(run: dict[str, Any]) -> dict[str, TaskSpec]:
    if "specs" in run:  # since format 5
        return {task: TaskSpec.from_json(fields) for task, fields in run["specs"].items()}
    sizes = run.get("vector_sizes", {})
    return {task: TaskSpec(n, sizes.get(task, 0)) for task, n in run["action_counts"].items()}
