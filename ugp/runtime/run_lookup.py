"""Finding the directory of a run that has no `--run-dir`, from its identity."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ugp.config.defaults import RECIPES
from ugp.config.fingerprint import (
    collect_code_digests,
    compute_fingerprint,
    select_learning_settings,
)
from ugp.config.loading import Layer
from ugp.config.resolution import resolve, resolve_continuation
from ugp.config.schema import Experiment, Settings
from ugp.continual import registry
from ugp.errors import BadInputError
from ugp.runtime.recipe_selection import has_automatic_recipe, select_recipe
from ugp.storage.checkpoint import Checkpoint
from ugp.storage.directory import resolve_persistent_path
from ugp.storage.identity import IDENTITY_FORMAT, RunIdentity
from ugp.storage.run_directory import RunDirectory, load_agent_checkpoint, sanitize_name

_FINGERPRINT_LENGTH = 6
_FINGERPRINT_GLOB = "[0-9a-f]" * _FINGERPRINT_LENGTH


def resolve_new_run(
    request: Layer, source: Checkpoint | None = None
) -> tuple[Settings, Checkpoint | None]:
    """Return the settings of a new run, and its source, which is loaded unless it is given."""
    if not request.get("source"):
        return resolve(request), None
    source = source or load_agent_checkpoint(Path(request["source"]))
    return resolve_continuation(request, source.settings, source.specs), source


def list_required_tasks(
    settings: Settings, earlier: Checkpoint | None, *, is_new: bool
) -> tuple[str, ...]:
    """Return the tasks whose envs the run will construct, given the agent that it starts from."""
    old_tasks = [task for task in earlier.specs if task not in settings.tasks] if earlier else []
    if earlier and not settings.has_evaluations(old_tasks):
        old_tasks = registry.list_required_tasks(settings, earlier) if is_new else []
    return *settings.tasks, *old_tasks


def locate_run(request: Layer, run_dir: Path | None) -> tuple[RunDirectory, Layer]:
    """Return the run's directory and, for a new run, what `select_recipe` adds to `request`."""
    path = resolve_persistent_path(run_dir) if run_dir else _find_run_of_any_recipe(request)
    recipe: Layer = {}
    if not (path and RunDirectory(path).is_initialized):
        recipe = select_recipe(request)
    return RunDirectory(path or find_run_directory(request | recipe)), recipe


def _find_run_of_any_recipe(request: Layer) -> Path | None:
    """Return the run that `request` began on other hardware, or with another budget or release."""
    for recipe in reversed(RECIPES) if has_automatic_recipe(request) else ():
        with suppress(BadInputError):  # another recipe's run may be damaged
            directory = RunDirectory(find_run_directory(request | {"recipe": recipe}))
            checkpoint = directory.load_latest_checkpoint()
            if checkpoint and "recipe" not in RunIdentity.read(directory, checkpoint).overrides:
                return directory.path
    return None


def find_run_directory(request: Layer) -> Path:
    """Return `runs/TASKS-FINGERPRINT`, or an existing run there with the same identity."""
    root, source_path = resolve_persistent_path(Path("runs")), request.get("source")
    if source_path and not Path(source_path).exists():
        return _find_run_of_deleted_source(request, root)
    try:
        settings, source = resolve_new_run(request)
    except BadInputError:
        # Tasks that an earlier release converted to images may no longer fit together.
        if not source_path and (path := _find_legacy_run(request, root, "*")):
            return path
        raise
    code = collect_code_digests(settings, list_required_tasks(settings, source, is_new=True))
    origin = source.to_origin() if source else None
    values = select_learning_settings(settings)
    fingerprint = compute_fingerprint(values, code, origin.digest if origin else None)
    tasks = sorted(settings.tasks)
    label = "-".join(tasks) if len(tasks) <= 3 else f"{len(tasks)}-tasks"
    label = sanitize_name(f"{label}-{settings.retention}" if settings.has_retention else label)
    if (path := root / f"{label}-{fingerprint[:_FINGERPRINT_LENGTH]}").exists():
        return path
    for candidate, checkpoint, identity in _iterate_runs(root, label):
        if checkpoint.origin == origin and identity.matches(checkpoint, settings, request, code):
            return candidate
    return path if source else _find_legacy_run(request, root, label) or path


def _find_legacy_run(request: Layer, root: Path, label: str) -> Path | None:
    """Resolve `request` with each legacy run's preprocessing, which determines the defaults."""
    for path, checkpoint, identity in _iterate_runs(root, label):
        if (
            identity.format_version < IDENTITY_FORMAT
            and set(request.get("tasks", ())) == checkpoint.specs.keys()
        ):
            with suppress(BadInputError):
                settings = resolve(request, checkpoint.specs)
                code = collect_code_digests(settings, settings.tasks)
                if identity.matches(checkpoint, settings, request, code):
                    return path
    return None


def _find_run_of_deleted_source(request: Layer, root: Path) -> Path:
    """A run's own experiment stands in for its source's, if it overrode the same settings."""
    matches, experiment = [], Experiment.model_fields.keys()
    for path, checkpoint, identity in _iterate_runs(root, "*"):
        if checkpoint.settings.source != request["source"]:
            continue
        if identity.is_legacy or experiment & identity.overrides == experiment & request.keys():
            with suppress(BadInputError):
                settings, _ = resolve_new_run(request, checkpoint)
                code = collect_code_digests(settings, settings.tasks)
                matches += [path] if identity.matches(checkpoint, settings, request, code) else []
    if len(matches) != 1:
        hint = f"; choose a --run-dir among {', '.join(map(str, matches))}" if matches else ""
        raise BadInputError(f"no run at {request['source']}{hint}")
    return matches[0]


def _iterate_runs(root: Path, label: str) -> Iterator[tuple[Path, Checkpoint, RunIdentity]]:
    for path in sorted(root.glob(f"{label}-{_FINGERPRINT_GLOB}")):
        with suppress(BadInputError):  # another run's damage does not concern this one
            if checkpoint := RunDirectory(path).load_latest_checkpoint():
                yield path, checkpoint, RunIdentity.read(RunDirectory(path), checkpoint)
