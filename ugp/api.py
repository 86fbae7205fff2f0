"""The functions of the Python API, which the command line also calls.

Each function imports its dependencies when it is called, because torch and Ray take seconds.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

from ugp.errors import BadInputError, FailedError, convert_value_errors
from ugp.reporting.console import configure_logging

if TYPE_CHECKING:
    from ugp.reporting.callbacks import Callback
    from ugp.reporting.html import Table
    from ugp.reporting.scores import Score
    from ugp.sampling.trained_agent import TrainedAgent
    from ugp.storage.checkpoint import Checkpoint
    from ugp.study.dataframes import Results
    from ugp.study.measuring import Measurement

configure_logging()

PathLike = str | os.PathLike[str]
Task = str | Callable[..., Any]  # a name, an env or handler class, or an env factory
Tasks = Task | Sequence[Task]
SettingValue = str | float | type | PathLike | Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """A finished run. It is accepted wherever the path of its directory is."""

    path: Path
    steps: int
    seconds: float
    steps_per_second: float
    scores: dict[str, "Score"]  # over each task's last 100 training episodes
    evaluated: dict[str, dict[int, float]]  # by task: the mean score at step 0 and the last step

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, kw_only=True)
class StudyResult:
    """A finished study: its directory, its main table, and the rows of `results.csv`."""

    path: Path
    table: "Table" = field(repr=False)
    measurements: list["Measurement"] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    tasks: Tasks | None = None,
    *,
    run_dir: PathLike | None = None,
    config: PathLike | None = None,
    trust_code: bool = False,
    callbacks: Sequence["Callback"] = (),
    **settings: SettingValue,
) -> TrainingResult:
    """Train an agent, or resume the run in `run_dir`. `settings` are those of `ugp train`."""
    launched = time.time()
    from ugp.config.loading import normalize_keys
    from ugp.config.resolution import merge_layers, read_config, validate_layer
    from ugp.reporting.evaluations import compute_endpoint_means
    from ugp.reporting.recorder import summarize_recent_episodes, summarize_run
    from ugp.runtime.driver import train
    from ugp.storage.trust import list_untrusted_directories
    from ugp_envs.import_guard import IMPORT_GUARD

    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise BadInputError(f"callbacks must be a list of callables, got {callbacks!r:.80}")
    config_path = Path(config).expanduser() if config else None
    with convert_value_errors():
        values = normalize_keys(_to_config_values(settings | {"tasks": tasks}))
    if "tasks" in values:
        _load_definitions([values.get("source"), run_dir], config_path)
    flags = validate_layer(values)
    is_stored_config = config_path and config_path.name == "config.toml" and not trust_code
    config_runs = [config_path] if config_path and is_stored_config else []
    with IMPORT_GUARD.block(list_untrusted_directories(config_runs, flags)):
        file_values = read_config(config_path) if config_path else {}
    request = merge_layers(file_values, flags)
    opened = [] if trust_code else [*config_runs, run_dir, request.get("source")]
    typed = flags if config_runs else request
    with IMPORT_GUARD.block(list_untrusted_directories(filter(None, opened), typed)):
        run, counters = train(request, Path(run_dir) if run_dir else None, launched, callbacks)
    return TrainingResult(
        path=run.directory.path,
        steps=counters.steps,
        seconds=counters.seconds,
        steps_per_second=summarize_run(counters, run.episodes)["steps_per_second"],
        scores=summarize_recent_episodes(run.episodes),
        evaluated=compute_endpoint_means(run.directory, counters.steps),
    )


def continue_from(
    source: PathLike,
    tasks: Tasks | None = None,
    *,
    run_dir: PathLike | None = None,
    config: PathLike | None = None,
    trust_code: bool = False,
    callbacks: Sequence["Callback"] = (),
    **settings: SettingValue,
) -> TrainingResult:
    """Train the agent in `source` on `tasks` in a new run, retaining its old tasks."""
    return train(
        tasks,
        run_dir=run_dir,
        config=config,
        trust_code=trust_code,
        callbacks=callbacks,
        source=source,
        **settings,
    )


def evaluate(
    run: PathLike,
    tasks: Tasks | None = None,
    *,
    episodes: int = 100,
    infer_task: bool = False,
    protocol: str | None = None,
    seed: int = 0,
    evaluation_actions: str | None = None,
    trust_code: bool = False,
) -> dict[str, "Score"]:
    """Score an agent over whole episodes, on Ray."""
    from ugp.config.loading import validate
    from ugp.config.schema import EvaluationOptions
    from ugp.runtime.evaluation import evaluate

    values = {"tasks": tasks, "infer_task": infer_task, "protocol": protocol, "seed": seed}
    values |= {"episodes": episodes, "evaluation_actions": evaluation_actions}
    options = validate(EvaluationOptions, _to_config_values(values))
    with _open_agent(run, trust_code) as checkpoint:
        return evaluate(_add_unseen_tasks(checkpoint, options.tasks), options)


def watch(
    run: PathLike,
    out: PathLike,
    tasks: Tasks | None = None,
    *,
    infer_task: bool = False,
    protocol: str | None = None,
    seed: int = 0,
    evaluation_actions: str | None = None,
    trust_code: bool = False,
) -> dict[str, "Score"]:
    """Record one episode of each task into the MP4 file `out`."""
    from ugp.config.loading import validate
    from ugp.config.schema import EpisodeOptions
    from ugp.reporting.video import record_video
    from ugp.storage.directory import resolve_persistent_path

    values = {"tasks": tasks, "infer_task": infer_task, "protocol": protocol, "seed": seed}
    values |= {"evaluation_actions": evaluation_actions}
    options = validate(EpisodeOptions, _to_config_values(values))
    with _open_agent(run, trust_code) as checkpoint:
        checkpoint = _add_unseen_tasks(checkpoint, options.tasks)
        return record_video(checkpoint, options, resolve_persistent_path(Path(out)))


def run_study(
    study: PathLike | Mapping[str, Any] = "paper",
    *,
    preset: str | None = None,
    seeds: int | None = None,
    run_dir: PathLike | None = None,
    redo: str | Sequence[str] = (),
) -> StudyResult:
    """Run or resume a study: a TOML file, its content as a dict, or the name of a built-in one.

    `redo` names arms to train again. Their earlier runs move to `superseded/`.
    """
    from ugp.study.directory import open_study
    from ugp.study.report import write_report
    from ugp.study.runner import run_study
    from ugp.study.study_file import find_study_file

    path = Path(run_dir) if run_dir else None
    source = _to_config_values(study) if isinstance(study, Mapping) else find_study_file(study)
    planned, directory = open_study(source, preset, seeds, path)
    failed = run_study(planned, directory, [redo] if isinstance(redo, str) else redo)
    table, measurements = write_report([directory.path], directory.path)
    if failed:
        raise FailedError(
            f"{', '.join(failed)} failed; the same command tries them again. "
            f"{directory.path / 'report.html'} has the other results"
        )
    return StudyResult(path=directory.path, table=table, measurements=measurements)


def load(run: PathLike, *, seed: int | None = None, trust_code: bool = False) -> "TrainedAgent":
    """Return the agent of a run directory or checkpoint, to act in this process without Ray."""
    with _open_agent(run, trust_code) as checkpoint:
        from ugp.sampling.trained_agent import TrainedAgent
        from ugp_envs.import_guard import IMPORT_GUARD

        return TrainedAgent(checkpoint, seed, IMPORT_GUARD.directories)


def load_results(path: PathLike) -> "Results":
    """Return the `episodes`, `evaluations` and `measurements` of a run or study, as DataFrames."""
    from ugp.storage.directory import resolve_persistent_path
    from ugp.study.dataframes import Results

    return Results(resolve_persistent_path(Path(path)))


def export(
    run: PathLike,
    out: PathLike,
    tasks: Tasks | None = None,
    *,
    format: str = "onnx",
    trust_code: bool = False,
) -> Path:
    """Write an agent's policy as an `onnx` file or an `rlmodule` directory, and return its path."""
    from ugp.config.loading import validate
    from ugp.config.schema import ExportOptions
    from ugp.exporting.formats import export_agent
    from ugp.storage.directory import resolve_persistent_path

    options = validate(ExportOptions, _to_config_values({"tasks": tasks, "format": format}))
    with _open_agent(run, trust_code) as checkpoint:
        export_agent(checkpoint, options, path := resolve_persistent_path(Path(out)))
    return path


def _load_definitions(runs: Sequence[PathLike | None], config: Path | None) -> None:
    """Define the tasks of `runs` and `config`, so that a flag may name them. Imports nothing."""
    from ugp.config.loading import normalize_keys, read_toml
    from ugp.config.resolution import validate_layer
    from ugp.storage.directory import resolve_persistent_path
    from ugp.storage.run_directory import load_agent_checkpoint

    # Any error is raised again, with its context, when these are opened for the run.
    for run in filter(None, runs):
        with suppress(BadInputError):
            load_agent_checkpoint(resolve_persistent_path(Path(run)))
    with suppress(OSError, ValueError):
        table = normalize_keys(read_toml(config)) if config else {}
        validate_layer({"define": table.get("define", {})})


@contextmanager
def _open_agent(run: PathLike, trust_code: bool) -> Iterator["Checkpoint"]:
    """Yield the checkpoint of `run`. Unless `trust_code`, code inside `run` cannot be imported."""
    from ugp.storage.directory import resolve_persistent_path
    from ugp.storage.run_directory import load_agent_checkpoint
    from ugp.storage.trust import list_untrusted_directories
    from ugp_envs.import_guard import IMPORT_GUARD

    with IMPORT_GUARD.block(list_untrusted_directories([] if trust_code else [run])):
        yield load_agent_checkpoint(resolve_persistent_path(Path(run)))


def _add_unseen_tasks(checkpoint: "Checkpoint", names: tuple[str, ...] | None) -> "Checkpoint":
    from ugp.config.defaults import check_shared_head
    from ugp.config.resolution import canonicalize_tasks

    if names and checkpoint.settings.heads == "shared":
        checkpoint = checkpoint.extend_shared_head(canonicalize_tasks(names, None)["tasks"])
        check_shared_head(checkpoint.settings, checkpoint.specs)
    return checkpoint


def _to_config_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert classes and paths to the strings that a config file would have, and drop None."""

    def convert(value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            return f"{value.__module__}:{value.__name__}"
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(convert, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {name: convert(value) for name, value in values.items() if value is not None}
