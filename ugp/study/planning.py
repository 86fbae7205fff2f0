"""Resolving a study file to a plan in which every run's settings are validated."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ugp.config.fingerprint import (
    CodeDigests,
    collect_code_digests,
    compute_fingerprint,
    select_learning_settings,
)
from ugp.config.loading import Layer, add_error_context, normalize_keys, validate
from ugp.config.resolution import (
    canonicalize_tasks,
    merge_layers,
    probe_spec,
    resolve,
    resolve_continuation,
    validate_layer,
)
from ugp.config.schema import (
    PRESETS,
    Budget,
    Continuation,
    EvaluationSchedule,
    Experiment,
    Resources,
    Settings,
)
from ugp.continual.registry import runs_in_first_phase
from ugp.errors import BadInputError, convert_value_errors
from ugp.storage.run_directory import sanitize_name
from ugp.study.expansion import expand_sequence, expand_sweep
from ugp.study.schema import (
    MAX_ARMS,
    Claim,
    Phase,
    Plan,
    Published,
    StudyFile,
    Table,
    describe_run,
)
from ugp.study.study_file import (
    StudySource,
    add_study_context,
    identify_source,
    match_name,
    read_study,
)
from ugp_envs.spec import TaskSpec

_DEFAULT_ENVS = 32  # fixed, so that a run learns the same way on any share of the cluster
_FINGERPRINT_LENGTH = 10
_NEW_DEFAULTS = {
    "evaluation_actions": "sharpened",
    "observations": "both",
    "balance_tasks": True,
}
_FIXED_IN_ARMS = ["seed", "source", "tasks", "define"]


class PlannedStudy(NamedTuple):
    """A plan, with the resolved settings and the code digests of each phase by its directory."""

    plan: Plan
    settings: dict[str, Settings]
    code: dict[str, CodeDigests]


def plan_study(
    source: StudySource,
    preset: str | None = None,
    seeds: Any = None,
    *,
    observations: str | None = None,
    earlier_defaults: Layer | None = None,
) -> PlannedStudy:
    """`observations` and `earlier_defaults` replace present defaults, as `Plan` describes."""
    with add_study_context(source):
        study, preset = read_study(source, preset)
        defaults = {"observations": observations} if observations else {}
        plan, settings, code = _Planner(study, defaults, earlier_defaults or {}).plan()
    seeds = study.seeds if seeds is None else seeds
    count = validate(StudyFile, {"seeds": seeds}).seeds
    changes = {
        "config": identify_source(source),
        "observations": observations,
        "earlier_defaults": earlier_defaults or {},
        "preset": preset,
        "seeds": tuple(range(plan.seeds[0], plan.seeds[0] + count)),
    }
    return PlannedStudy(plan.model_copy(update=changes), settings, code)


class _Planner:
    def __init__(self, study: StudyFile, defaults: Layer, earlier_defaults: Layer) -> None:
        self._study, self._earlier_defaults = study, earlier_defaults
        self._sequence = list(expand_sequence(study))
        self._directories: dict[str, str] = {}  # by fingerprint
        self._settings: dict[str, Settings] = {}
        self._code: dict[str, CodeDigests] = {}
        self._code_cache: CodeDigests = {}
        with add_error_context("settings"):
            shared = {"define": study.define} | normalize_keys(study.settings)
            self._shared = defaults | _validate_settings(shared, forbidden=["source"])
        self._first_seed = self._shared.pop("seed", 0)
        self._parents: dict[str, str] = {}
        self._layers: dict[str, Layer] = {}
        for name, table in study.phases.items():
            with add_error_context(f"phase {name}"):
                layer = normalize_keys(table)
                parent = layer.pop("source", None)
                if parent is not None:
                    self._parents[name] = match_name("phase", parent, study.phases)
                self._layers[name] = _validate_settings(layer, forbidden=["seed", "define"])
                if "tasks" not in self._shared | layer:
                    raise BadInputError("it names no tasks")
        self._chains = {name: self._list_ancestry(name) for name in study.phases}

    def plan(self) -> PlannedStudy:
        declared, sweeps = self._read_arms()
        reached = {*self._parents.values(), *(last for last, _ in declared.values())}
        implied: dict[str, tuple[str, Layer]] = {
            name: (name, {}) for name in self._study.phases if name not in reached
        }
        if clash := implied.keys() & declared.keys():
            raise BadInputError(f"{min(clash)} names both an arm and a phase that is in no arm")
        arms = {}
        for name, (last, layer) in (implied | declared).items():
            with add_error_context(f"arm {name}" if name in declared else f"phase {name}"):
                arms[name] = self._plan_phases(last, layer)
        arms |= self._plan_references()
        variants = {name: [name] for name in arms} | {name: [*one] for name, one in sweeps.items()}
        plan = Plan(
            title=self._study.title,
            seeds=(self._first_seed,),
            arms=arms,
            sweeps={name: one for each in sweeps.values() for name, one in each.items() if one},
            claims=tuple(_resolve_claim(claim, variants) for claim in self._study.claims),
            published=self._study.published and _resolve_published(self._study.published, arms),
        )
        used = [phase.directory for phase, _ in plan.list_phases()]
        settings = {directory: self._settings[directory] for directory in used}
        return PlannedStudy(
            plan, settings, {directory: self._code[directory] for directory in used}
        )

    def _read_arms(self) -> tuple[dict[str, tuple[str, Layer]], dict[str, dict[str, Table]]]:
        """Return each arm's last phase and settings, and its swept values by its declared name."""
        declared: dict[str, tuple[str, Layer]] = {}
        sweeps: dict[str, dict[str, Table]] = {}
        for name, table in self._study.arms.items():
            with add_error_context(f"arm {name}"):
                layer = normalize_keys(table)
                if not (last := layer.pop("phase", self._sequence and self._sequence[-1])):
                    raise BadInputError("it names no phase to end with")
                last = match_name("phase", last, self._study.phases)
                for variant, (values, swept) in expand_sweep(name, layer).items():
                    if variant in declared or len(declared) == MAX_ARMS:
                        raise BadInputError(
                            f"a study has at most {MAX_ARMS} arms, with unique names"
                        )
                    declared[variant] = last, _validate_settings(values, forbidden=_FIXED_IN_ARMS)
                    sweeps.setdefault(name, {})[variant] = swept
        return declared, sweeps

    def _plan_references(self) -> dict[str, tuple[Phase, ...]]:
        """Return an arm of one first phase for each reference to the sequence."""
        layers = dict[str, Layer]()
        plain: Layer = {"retention": "none", "plasticity": "none", "plasticity_options": {}}
        for name in self._sequence if "scratch" in self._study.references else ():
            if self._layers[name] not in layers.values():
                layers[f"{name} from scratch"] = self._layers[name]
        if "joint" in self._study.references:
            phases = self._plan_phases(self._sequence[-1], plain)
            budgets = [
                Counter({u: one.request[u] for u in Budget.model_fields if u in one.request})
                for one in phases
            ]
            tasks = dict.fromkeys(task for one in phases for task in one.request["tasks"])
            with add_error_context("the joint reference"):
                layers["joint"] = validate_layer({"tasks": [*tasks], **sum(budgets, Counter())})
        if clash := layers.keys() & {*self._study.arms, *self._layers}:
            raise BadInputError(f"{min(clash)} names both a reference and an arm or a phase")
        self._layers |= layers
        self._chains |= {name: [name] for name in layers}
        return {name: self._plan_phases(name, plain) for name in layers}

    def _list_ancestry(self, last: str) -> list[str]:
        chain = [last]
        while (parent := self._parents.get(chain[-1])) is not None:
            if parent in chain:
                raise BadInputError(f"the phases form a cycle: {' from '.join([*chain, parent])}")
            chain.append(parent)
        return chain[::-1]

    def _plan_phases(self, last: str, arm: Layer) -> tuple[Phase, ...]:
        phases, specs, fingerprint, settings = [], dict[str, TaskSpec](), None, None
        for name in self._chains[last]:
            request = merge_layers({"evaluated": "all"}, self._shared, self._layers[name], arm)
            if not {"envs", "actors"} & {*request, *PRESETS[request.get("preset", "default")]}:
                request["envs"] = _DEFAULT_ENVS
            if settings is None:
                request, settings = self._resolve_first_phase(request)
            else:
                request = self._add_retention_defaults(request)
                continued = request | {"source": self._parents[name]}
                parent, settings = settings, resolve_continuation(continued, settings, specs)
                if pinned := self._select_pinned_defaults(request, settings):
                    request |= pinned
                    settings = resolve_continuation(continued | pinned, parent, specs)
            settings.check_layout()
            if settings.evaluated != "all":
                raise BadInputError("a study evaluates all tasks")
            budget = settings.model_dump(include=set(Budget.model_fields), exclude_none=True)
            for task in settings.tasks:
                specs[task] = specs.get(task) or probe_spec(task, settings.observations)
            code = collect_code_digests(settings, tuple(specs), self._code_cache)
            # Arms that differ in any setting get separate runs.
            arm_only = arm.keys() & {*Resources.model_fields, *EvaluationSchedule.model_fields}
            values = select_learning_settings(settings) | budget | {k: arm[k] for k in arm_only}
            del values["seed"]
            fingerprint = compute_fingerprint(values, code, fingerprint)[:_FINGERPRINT_LENGTH]
            method = [sanitize_name(settings.retention)] if settings.has_retention else []
            directory = "-".join(filter(None, [sanitize_name(name)[:60], *method, fingerprint]))
            directory = self._directories.setdefault(fingerprint, directory)
            self._settings[directory], self._code[directory] = settings, code
            phases.append(
                Phase(
                    name=name,
                    folder=directory,
                    description=describe_run(settings),
                    request=merge_layers(budget, request),
                )
            )
        return tuple(phases)

    def _resolve_first_phase(self, request: Layer) -> tuple[Layer, Settings]:
        with convert_value_errors():
            is_needed = runs_in_first_phase(request.get("retention", "none"))
        is_needed |= request.get("schedule", "joint") != "joint"
        unused = () if is_needed else Continuation.model_fields
        request = {key: value for key, value in request.items() if key not in unused}
        settings = resolve(request, related=self._all_specs)
        if pinned := self._select_pinned_defaults(request, settings):
            request |= pinned
            settings = resolve(request, related=self._all_specs)
        request["recipe"] = settings.recipe  # so that it does not depend on the hardware
        # A run resolves its request alone, so it needs what the other phases' tasks have changed.
        # The runs of a study of format 3 did not get that, and must still resume.
        planned = settings.model_dump(include=set(Experiment.model_fields))
        while "clear_states" not in self._earlier_defaults and (
            changes := {k: planned[k] for k, v in resolve(request) if planned.get(k, v) != v}
        ):
            request |= changes
        return request, settings

    def _select_pinned_defaults(self, request: Layer, settings: Settings) -> Layer:
        """Return the earlier defaults of the settings whose new default `settings` has taken."""
        return {
            name: self._earlier_defaults[name]
            for name, new_default in _NEW_DEFAULTS.items()
            if name in self._earlier_defaults.keys() - request.keys()
            and getattr(settings, name) == new_default
        }

    def _add_retention_defaults(self, request: Layer) -> Layer:
        # The Experiment settings are inherited from the first phase.
        overridden = {*PRESETS[request.get("preset", "default")], *Experiment.model_fields}
        if "ewc" in request.get("retention", "").split("-") and request.get("retention_options"):
            overridden.add("ewc_lambda")  # by the option `strength`
        return {k: v for k, v in self._earlier_defaults.items() if k not in overridden} | request

    @cached_property
    def _all_specs(self) -> list[TaskSpec]:
        specs = []
        for layer in self._layers.values():
            request = self._shared | layer
            for task in request["tasks"]:
                with suppress(BadInputError):  # reported with its own phase
                    specs.append(probe_spec(task, request.get("observations", "native")))
        return specs


def _validate_settings(layer: Layer, *, forbidden: list[str]) -> Layer:
    for name in forbidden:
        if name in layer:
            raise BadInputError(f"{name.replace('source', 'from')} cannot be set here")
    return validate_layer(layer)


def _resolve_claim(claim: Claim, variants: Mapping[str, list[str]]) -> Claim:
    """The name of a swept arm stands for all its variants."""
    with add_error_context("claims"):
        return claim.model_copy(
            update={
                side: tuple(
                    variant
                    for name in getattr(claim, side)
                    for variant in variants[match_name("arm", name, variants)]
                )
                for side in ("arms", "above")
            }
        )


def _resolve_published(published: Published, arms: Mapping[str, tuple[Phase, ...]]) -> Published:
    names = [*arms, *(phases[0].name for phases in arms.values())]
    with add_error_context("published"):
        scores = {
            match_name("arm", name, names): {
                canonicalize_tasks((task,), None)["tasks"][0]: score
                for task, score in by_task.items()
            }
            for name, by_task in published.scores.items()
        }
    return published.model_copy(update={"scores": scores})
