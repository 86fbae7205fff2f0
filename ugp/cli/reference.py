"""Generates docs/settings.md from the schema: `python -m ugp.cli.reference > docs/settings.md`."""

from pydantic import BaseModel

from ugp.cli.flags import TRAIN_GROUPS, format_default, get_flag_name, get_metavar, list_flag_fields
from ugp.config.defaults import DEFAULTS_BY_CONDITION, RECIPES
from ugp.config.schema import PRESETS, EvaluationOptions, Experiment

_INTRODUCTION = """# Settings

Each setting of `ugp train` is a flag, a key of a `--config` or study file, and a keyword of the
Python API; keys and keywords use underscores. `python -m ugp.cli.reference` generates this page.
Files and Python also take [`define`](tasks.md#defining-a-task).
"""


def format_reference() -> str:
    sections = [_format_section(title.capitalize(), model) for model, title in TRAIN_GROUPS]
    return "\n".join(
        [_INTRODUCTION, *sections, _format_section("`ugp evaluate`", EvaluationOptions)]
    )


def _format_section(title: str, model: type[BaseModel]) -> str:
    lines = [f"## {title}", "", "| Flag | Value | Default | Meaning |", "|---|---|---|---|"]
    recipes = {f"`{name}` recipe": values for name, values in RECIPES.items()}
    variants = {**DEFAULTS_BY_CONDITION, **recipes, "`paper` preset": PRESETS["paper"]}
    for name, field in list_flag_fields(model):
        defaults = [format_default(field.default)]
        for label, values in variants.items() if model is not EvaluationOptions else ():
            if values.get(name, field.default) != field.default:
                defaults.append(f"{label}: {values[name]}")
        is_switch = field.default is False and name not in Experiment.model_fields
        metavar = "" if is_switch else get_metavar(name, field.annotation)
        cells = (
            f"`{get_flag_name(name)}`",
            metavar.replace("|", ", "),
            "; ".join(filter(None, defaults)),
        )
        lines.append(f"| {' | '.join(cells)} | {field.description} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(format_reference(), end="")
