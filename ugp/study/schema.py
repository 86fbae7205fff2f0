"""The schemas of a study file and of the plan that it resolves to."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ugp.config.schema import Settings, StrictModel
from ugp.config.value_types import CaseInsensitive, Count, Real
from ugp.continual.registry import describe_method

BUILT_IN_DIRECTORY = Path(__file__).with_name("built_in")
MAX_PHASES = MAX_ARMS = 256
PLAN_FORMAT = 7

Table = dict[str, Any]
SeedCount = Annotated[Count, Field(ge=1, le=100)]
Reference = Annotated[Literal["scratch", "joint"], CaseInsensitive]


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ArmNames = Annotated[tuple[str, ...], BeforeValidator(_wrap_string), Field(min_length=1)]


class Claim(StrictModel):
    """Each of `arms` should score higher in `metric` than each arm in `above`."""

    text: str
    metric: Annotated[Literal["new_score", "retention", "forward_transfer"], CaseInsensitive]
    arms: ArmNames
    above: ArmNames


class Published(StrictModel):
    """Published final scores, by arm or first phase and then by task."""

    budget: str
    scores: dict[str, dict[str, Real]]


class StudyFile(StrictModel):
    title: str = "Study"
    seeds: SeedCount = 3
    define: Table = Field(default_factory=dict)
    settings: Table = Field(default_factory=dict)
    sequence: Annotated[tuple[str | list[str] | Table, ...], Field(max_length=MAX_PHASES)] = ()
    cycles: Annotated[Count, Field(ge=1, le=MAX_PHASES)] = 1
    references: Annotated[tuple[Reference, ...], BeforeValidator(_wrap_string)] = ()
    phases: Annotated[dict[str, Table], Field(max_length=MAX_PHASES)] = Field(default_factory=dict)
    arms: Annotated[dict[str, Table], Field(max_length=MAX_ARMS)] = Field(default_factory=dict)
    claims: tuple[Claim, ...] = ()
    published: Published | None = None
    presets: dict[str, Table] = Field(default_factory=dict)


class Phase(StrictModel):
    """A phase as one arm trains it. Arms whose phases have the same `directory` share the runs."""

    name: str
    directory: str = Field(alias="folder")
    description: str
    request: Table  # without the seed and the source


class Plan(StrictModel):
    """`study.json`. Field names and aliases are stored keys. An arm lists its phases in order."""

    format_version: int = PLAN_FORMAT
    title: str
    config: str | None = None  # the study file, relative to the working directory if inside it
    # The default of the `observations` setting, if the study began under a release with another.
    observations: str | None = None
    keeps_images: bool = Field(default=False, exclude=True)  # in format 2: whether that was "image"
    # The same for other settings. They are implied in format 3 and earlier.
    earlier_defaults: Table = Field(default_factory=dict)
    preset: str | None = None
    seeds: tuple[int, ...]
    arms: dict[str, tuple[Phase, ...]]
    sweeps: dict[str, Table] = Field(default_factory=dict)  # by arm: its swept settings' values
    claims: tuple[Claim, ...] = ()
    published: Published | None = None

    def list_phases(self) -> list[tuple[Phase, Phase | None]]:
        """Return each distinct phase with its parent. A parent precedes its children."""
        pairs = (
            pair for arm in self.arms.values() for pair in zip(arm, [None, *arm], strict=False)
        )
        return list({phase.directory: (phase, parent) for phase, parent in pairs}.values())

    def get_label(self, phase: Phase) -> str:
        """Return the name of the arm that ends in `phase`, or else a unique name for the phase."""
        for name, arm in self.arms.items():
            if arm[-1].directory == phase.directory:
                return name
        arm_by_directory = {
            other.directory: name
            for name, arm in reversed(self.arms.items())
            for other in arm
            if other.name == phase.name
        }
        if len(arm_by_directory) == 1:
            return phase.name
        return f"{phase.name} of {arm_by_directory[phase.directory]}"


def describe_run(settings: Settings) -> str:
    """Return the tasks, the budget and the retention method of a run, on one line."""
    method = f", retention {describe_method(settings)}" if settings.has_retention else ""
    if settings.plasticity != "none":
        method += f", plasticity {describe_method(settings, 'plasticity')}"
    if settings.update_rule != "gradient":
        method += f", update rule {settings.update_rule}"
    if settings.is_stream:
        method += f", {settings.schedule} with {settings.task_labels} labels"
    return f"{' + '.join(settings.tasks)} ({settings.describe_budget()}{method})"
