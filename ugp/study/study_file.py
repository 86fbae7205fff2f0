"""Finding and reading a study file, with its preset applied."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ugp.config.loading import add_error_context, normalize_keys, read_toml, validate
from ugp.config.resolution import (
    merge_layers,
)
from ugp.errors import BadInputError, make_unknown_name_error
from ugp.storage.run_directory import sanitize_name
from ugp.study.expansion import expand_sequence
from ugp.study.schema import (
    BUILT_IN_DIRECTORY,
    MAX_PHASES,
    StudyFile,
)

DEFAULT_PRESET = "laptop"

StudySource = Path | Mapping[str, Any]  # a study file, or its content


def find_study_file(study: str | os.PathLike[str]) -> Path:
    """Return the file of the built-in study named `study`, or else `study` as a path."""
    built_in = {path.stem: path for path in BUILT_IN_DIRECTORY.glob("*.toml")}
    if isinstance(study, str) and study.strip().lower() in built_in:
        return built_in[study.strip().lower()]
    if not (path := Path(study).expanduser()).exists() and path.stem == str(path):
        raise make_unknown_name_error("study", str(path), built_in)
    return path


def get_default_name(source: StudySource, preset: str | None) -> str:
    """Return `study-FILE-PRESET`, the name of the default directory."""
    with add_study_context(source):
        study, preset = read_study(source, preset)
    stem = source.stem if isinstance(source, Path) else sanitize_name(study.title)[:60]
    stem = "" if source == BUILT_IN_DIRECTORY / "paper.toml" else stem
    return "-".join(filter(None, ["study", stem, preset and re.sub(r"\W", "_", preset)]))


def identify_source(source: StudySource) -> str | None:
    """Return `Plan.config`."""
    if not isinstance(source, Path):
        return None
    if source.parent == BUILT_IN_DIRECTORY:
        return f"<{source.stem}>"
    path = source.resolve()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def add_study_context(source: StudySource) -> AbstractContextManager[None]:
    if not isinstance(source, Path):
        return add_error_context("the study")
    is_built_in = source.parent == BUILT_IN_DIRECTORY
    return add_error_context(f"the {source.stem} study" if is_built_in else source)


def read_study(source: StudySource, preset: str | None) -> tuple[StudyFile, str | None]:
    """Return the file with the preset's entries applied, and the name of that preset."""
    table = read_toml(source) if isinstance(source, Path) else source
    study = validate(StudyFile, normalize_keys(table))
    if preset is None and DEFAULT_PRESET not in study.presets:
        return _add_sequence_phases(study), None
    name = match_name("preset", DEFAULT_PRESET if preset is None else preset, study.presets)
    with add_error_context(f"preset {name}"):
        changes = normalize_keys(study.presets[name])
        parsed = validate(StudyFile, changes)
        update = {key: getattr(parsed, key) for key in changes}
        shorthands = {key: update[key] for key in update.keys() & {"sequence", "cycles"}}
        study = _add_sequence_phases(study.model_copy(update=shorthands))
        update["settings"] = merge_layers(
            normalize_keys(study.settings), normalize_keys(parsed.settings)
        )
        for kind in ("phase", "arm"):
            tables = update[f"{kind}s"] = dict(getattr(study, f"{kind}s"))
            for key, table in changes.get(f"{kind}s", {}).items():
                key = match_name(kind, key, tables)
                tables[key] = merge_layers(normalize_keys(tables[key]), normalize_keys(table))
    return study.model_copy(update=update), name


def _add_sequence_phases(study: StudyFile) -> StudyFile:
    """An entry of `phases` with the name of one of the sequence's adds settings to that phase."""
    if not study.sequence and study.model_fields_set & {"cycles", "references"}:
        raise BadInputError("cycles and references need a sequence")
    phases = expand_sequence(study)
    for name, table in study.phases.items():
        phases[name] = merge_layers(phases.get(name, {}), normalize_keys(table))
    if not 1 <= len(phases) <= MAX_PHASES:
        raise BadInputError(f"it must have a sequence or phases, at most {MAX_PHASES} in all")
    return study.model_copy(update={"phases": phases})


def match_name(kind: str, name: Any, known: Iterable[str]) -> str:
    """Return the one of `known` that `name` spells, ignoring case."""
    if not isinstance(name, str):
        raise BadInputError(f"{name!r:.80} should be the name of one {kind}")
    spellings = {option.strip().casefold(): option for option in known}
    if name in known or name.strip().casefold() in spellings:
        return name if name in known else spellings[name.strip().casefold()]
    raise make_unknown_name_error(kind, name, known)
