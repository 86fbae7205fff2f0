"""Resolving command-line flags and a directory's stored plan into the trials to run."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from ugp.config.fingerprint import hash_json
from ugp.config.loading import Layer, validate
from ugp.config.schema import StrictModel
from ugp.config.value_types import normalize_name
from ugp.errors import BadInputError, make_unknown_name_error
from ugp.whathow.experiments.settings import EXPERIMENTS, TrialSelection, TrialSettings, TrialSpec

PLAN_FORMAT = 1
_MIN_FID_IMAGES = 20


@cache
def get_experiment_config(experiment: str) -> dict[str, Any]:
    """Return the table of `experiment` in `presets.toml`."""
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8"))[experiment]


def get_preset_settings(experiment: str, preset: str, method: str, overrides: Layer) -> Layer:
    """Return the settings of `method`: its defaults, then `preset`, then `overrides`.

    Values for settings that `method` does not have are ignored.
    """
    config = get_experiment_config(experiment)
    defaults = config["settings"] | config["methods"][method]
    changes = config["presets"][preset] | overrides
    return {name: changes.get(name, value) for name, value in defaults.items()}


class ExperimentPlan(StrictModel):
    """The content of `whathow.json`: every trial requested in a directory.

    Field names, or their aliases, are the stored keys.
    """

    format_version: int = PLAN_FORMAT
    experiment: str
    preset: str
    # The flags of the first command, which also apply to methods that are added later.
    overrides: Layer = Field(default_factory=dict, alias="given")
    settings: dict[str, TrialSettings] = Field(default_factory=dict)
    seeds: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    training_images: int = 0
    data_digest: str | None = None

    def get_spec(self, method: str, seed: int) -> TrialSpec:
        settings = self.settings[method]
        return TrialSpec(experiment=self.experiment, method=method, seed=seed, settings=settings)


@dataclass(frozen=True)
class ExperimentRequest:
    """The validated arguments of one `ugp whathow` command."""

    experiment: str
    selection: TrialSelection
    methods: tuple[str, ...]
    overrides: Layer

    @property
    def default_directory(self) -> Path:
        """The default output directory, whose name includes a hash of any overrides."""
        suffix = f"-{hash_json(self.overrides)[:8]}" if self.overrides else ""
        return Path("runs") / f"whathow-{self.experiment}-{self.selection.preset}{suffix}"


def parse_request(experiment: str, selection_flags: Layer, settings: Layer) -> ExperimentRequest:
    """Validate the experiment's name and the flags, and return them as a request."""
    if (experiment := normalize_name(experiment)) not in EXPERIMENTS:
        raise make_unknown_name_error("experiment", experiment, EXPERIMENTS)
    selection, config = validate(TrialSelection, selection_flags), get_experiment_config(experiment)
    available = config["methods"]
    if selection.device == "auto" and config.get("prefers_cpu"):
        selection = selection.model_copy(update={"device": "cpu"})
    if selection.methods == ():
        raise BadInputError("--methods must name at least one method")
    methods = tuple(dict.fromkeys(map(normalize_name, selection.methods or available)))
    for method in methods:
        if method not in available:
            choices = ", ".join(available)
            raise BadInputError(f"{experiment} has no method {method!r:.80}, only {choices}")
    overrides = validate(TrialSettings, settings).model_dump(exclude_unset=True)
    for name, value in overrides.items():
        if not any(name in get_preset_settings(experiment, "paper", m, {}) for m in methods):
            raise BadInputError(f"{name} is not a setting of {', '.join(methods)} in {experiment}")
        if name == "tasks" and value > (max_tasks := config["max_tasks"]):
            raise BadInputError(f"tasks must be at most {max_tasks} in {experiment}, got {value}")
        if name == "inception_images" and 0 < value < _MIN_FID_IMAGES:
            raise BadInputError(f"{name} must be 0 or at least {_MIN_FID_IMAGES}, got {value}")
    return ExperimentRequest(experiment, selection, methods, overrides)


def plan_trials(
    request: ExperimentRequest, stored: ExperimentPlan | None
) -> tuple[ExperimentPlan, list[TrialSpec]]:
    """Return `stored` with the request's trials added, and the specs of those trials.

    The specs are ordered by seed, and within a seed with the slowest methods first.
    """
    experiment, selection, overrides = request.experiment, request.selection, request.overrides
    plan = stored or ExperimentPlan(experiment=experiment, preset=selection.preset, given=overrides)
    expected = {"experiment": experiment} | selection.model_dump(exclude_unset=True)
    _check_unchanged("", plan.model_dump(include={"experiment", "preset"}), expected)
    config = get_experiment_config(plan.experiment)
    seed_count = selection.seeds or config["presets"][plan.preset]["seeds"]
    new_seeds = range(selection.first_seed, selection.first_seed + seed_count)
    settings, seeds = dict(plan.settings), dict(plan.seeds)
    for method in request.methods:
        values = get_preset_settings(experiment, plan.preset, method, plan.overrides | overrides)
        existing = settings.setdefault(method, validate(TrialSettings, values))
        _check_unchanged(f"{method}'s ", existing.model_dump(exclude_none=True), overrides)
        seeds[method] = tuple(sorted({*seeds.get(method, ()), *new_seeds}))
    plan = plan.model_copy(update={"settings": settings, "seeds": seeds})
    methods = [name for name in config["methods"] if name in request.methods]
    return plan, [plan.get_spec(method, seed) for seed in new_seeds for method in reversed(methods)]


def _check_unchanged(prefix: str, existing: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    for name, value in existing.items():
        if expected.get(name, value) != value:
            raise BadInputError(
                f"the run directory holds a different experiment ({prefix}{name} is {value}, "
                f"not {expected[name]}); choose another --run-dir"
            )
