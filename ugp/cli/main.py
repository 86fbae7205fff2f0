"""The `ugp` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import ugp
from ugp.cli.flags import TRAIN_GROUPS, Parser, add_flags, get_explicit_flags
from ugp.config.schema import (
    EpisodeOptions,
    EvaluationOptions,
    ExportOptions,
    Resources,
    Settings,
)
from ugp.errors import BadInputError, FailedError
from ugp.reporting.console import configure_logging
from ugp.whathow.experiments.settings import EXPERIMENTS, TrialSelection, TrialSettings

if TYPE_CHECKING:
    from ugp.reporting.html import Table


def run() -> NoReturn:
    """The console entry point."""
    # Native code in an env may write to descriptor 1, so results get a descriptor of their own.
    sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.exit(main())


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 when done, 2 for bad input, and otherwise non-zero."""
    configure_logging()
    try:
        arguments, unrecognized = _build_parser().parse_known_args(argv)
        if unrecognized:
            arguments.parser.reject_unrecognized(unrecognized)
        arguments.command(arguments)
    except (BadInputError, FailedError, OSError) as error:
        print(f"ugp: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1
    except KeyboardInterrupt as interrupt:
        print("ugp: interrupted", file=sys.stderr)
        return getattr(interrupt, "exit_status", 128 + signal.SIGINT)
    return 0


def _build_parser() -> Parser:
    parser = Parser(prog="ugp", description="Train one agent on several tasks, on Ray.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(command: Callable[[argparse.Namespace], None]) -> Parser:
        added = commands.add_parser(
            command.__name__.removeprefix("_run_"),
            help=command.__doc__,
            description=command.__doc__,
        )
        added.set_defaults(command=command, parser=added)
        return added

    train = add_command(_run_train)
    train.add_argument("--config", type=Path, metavar="FILE", help="settings in TOML; flags win")
    train.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="the output directory [runs/TASKS-FINGERPRINT]"
    )
    for model, title in TRAIN_GROUPS:
        add_flags(train, model, title)

    evaluate, watch, export = (
        add_command(_run_evaluate),
        add_command(_run_watch),
        add_command(_run_export),
    )
    for command in (evaluate, watch, export):
        command.add_argument(
            "run", type=Path, metavar="RUN", help="a run directory or a checkpoint"
        )
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_flags(evaluate, EvaluationOptions, "episodes")
    watch.add_argument("--out", type=Path, metavar="FILE.mp4", required=True, help="the video")
    add_flags(watch, EpisodeOptions, "episodes")
    export.add_argument("--out", type=Path, metavar="PATH", required=True, help="the output path")
    add_flags(export, ExportOptions, "export")

    study = add_command(_run_study)
    study.add_argument(
        "name", nargs="?", metavar="paper|cora|streams|quick|...", help="a built-in study [paper]"
    )
    study.add_argument("--config", type=Path, metavar="FILE", help="your own, in TOML")
    study.add_argument("--preset", metavar="smoke|laptop|paper", help="its size [laptop]")
    study.add_argument("--seeds", metavar="N", help="how many seeds [the study's]")
    study.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="the output directory [runs/study-NAME-PRESET]"
    )
    study.add_argument(
        "--redo", nargs="+", metavar="ARM", help="train these arms again, and keep their old runs"
    )

    whathow = add_command(_run_whathow)
    whathow.add_argument("experiment", metavar="EXPERIMENT", help="|".join(EXPERIMENTS))
    whathow.add_argument(
        "--data-dir", type=Path, metavar="DIR", help="a local copy of the data [download it once]"
    )
    whathow.add_argument(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="the output directory [runs/whathow-NAME-PRESET]",
    )
    add_flags(whathow, TrialSelection, "trials")
    add_flags(
        whathow, TrialSettings, "settings, for each chosen method that has them [the preset's]"
    )

    scale = add_command(_run_scale)
    scale.add_argument(
        "run", type=Path, metavar="RUN", help="the directory of a run that is training"
    )
    scale.add_argument("actors", metavar="N", help="how many actors, or auto")

    report = add_command(_run_report)
    report.add_argument(
        "directories",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="studies or runs, or one What & How directory",
    )
    report.add_argument("--out", type=Path, metavar="DIR", help="the output path [the first DIR]")
    for command in (train, evaluate, watch, export, report):
        command.add_argument(
            "--trust-code", action="store_true", help="import modules stored inside the run"
        )
    return parser


def _run_train(arguments: argparse.Namespace) -> None:
    """Train an agent, continue an earlier one on new tasks, or resume the run in its directory."""
    from ugp.reporting.scores import print_evaluations, print_scores

    settings = get_explicit_flags(arguments, Settings)
    run = ugp.train(
        run_dir=arguments.run_dir,
        config=arguments.config,
        trust_code=arguments.trust_code,
        **settings,
    )
    rate = f"{run.steps:,} steps at {run.steps_per_second:,.0f} a second"
    if run.scores:
        print_scores(f"{rate}. The latest training episodes:", run.scores, intervals=False)
    else:
        print(f"{rate}. No training episode has ended; `ugp evaluate` scores the agent.")
    if run.evaluated:
        print_evaluations(run.evaluated, run.steps)


def _run_evaluate(arguments: argparse.Namespace) -> None:
    """Score a trained agent over whole episodes."""
    from ugp.reporting.scores import print_scores

    with redirect_stdout(sys.stderr):  # an env's own output would corrupt the JSON
        scores = ugp.evaluate(
            arguments.run,
            trust_code=arguments.trust_code,
            **get_explicit_flags(arguments, EvaluationOptions),
        )
    if arguments.json:
        fields = {
            task: {name: value for name, value in score._asdict().items() if value is not None}
            for task, score in scores.items()
        }
        print(json.dumps(fields))
    else:
        print_scores("With 95% intervals:", scores)


def _run_watch(arguments: argparse.Namespace) -> None:
    """Record a video of a trained agent."""
    from ugp.reporting.scores import print_scores
    from ugp.storage.directory import resolve_persistent_path

    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or pygame complains on a server
        os.environ.setdefault(driver, "dummy")
    scores = ugp.watch(
        arguments.run,
        arguments.out,
        trust_code=arguments.trust_code,
        **get_explicit_flags(arguments, EpisodeOptions),
    )
    print_scores(f"Wrote {resolve_persistent_path(arguments.out)}", scores)


def _run_export(arguments: argparse.Namespace) -> None:
    """Write a trained agent's policy for ONNX Runtime or RLlib."""
    options = get_explicit_flags(arguments, ExportOptions)
    path = ugp.export(arguments.run, arguments.out, trust_code=arguments.trust_code, **options)
    print(f"Wrote {path}")


def _run_study(arguments: argparse.Namespace) -> None:
    """Measure transfer and forgetting over arms and seeds, or resume the study in its directory."""
    if arguments.name and arguments.config:
        raise BadInputError("give a study's name or --config, not both")
    study = ugp.run_study(
        arguments.config or arguments.name or "paper",
        preset=arguments.preset,
        seeds=arguments.seeds,
        run_dir=arguments.run_dir,
        redo=arguments.redo or (),
    )
    _print_report(study.path, study.table)


def _run_whathow(arguments: argparse.Namespace) -> None:
    """Run an experiment of the What & How paper, or resume the one in its directory."""
    from ugp.storage.directory import resolve_persistent_path
    from ugp.whathow.experiments.directory import ExperimentDirectory
    from ugp.whathow.experiments.planning import parse_request
    from ugp.whathow.experiments.runner import run_experiment

    chosen = (
        get_explicit_flags(arguments, TrialSelection),
        get_explicit_flags(arguments, TrialSettings),
    )
    request = parse_request(arguments.experiment, *chosen)
    path = resolve_persistent_path(arguments.run_dir or request.default_directory)
    data_dir = arguments.data_dir and arguments.data_dir.expanduser()
    failed = run_experiment(request, ExperimentDirectory(path), data_dir)
    _run_report(argparse.Namespace(directories=[path], out=None, trust_code=False))
    if failed:
        raise FailedError(f"{', '.join(failed)} failed; the same command tries them again")


def _run_scale(arguments: argparse.Namespace) -> None:
    """Change the number of actors of a run while it trains."""
    from ugp.config.loading import validate
    from ugp.storage.directory import resolve_persistent_path
    from ugp.storage.run_directory import RunDirectory
    from ugp.storage.scale_requests import request_scale

    actors = validate(Resources, {"actors": arguments.actors}).actors
    print(request_scale(RunDirectory(resolve_persistent_path(arguments.run)), actors))


def _run_report(arguments: argparse.Namespace) -> None:
    """Write report.html and results.csv for studies and experiments, finished or not, or runs."""
    from ugp.storage.directory import resolve_persistent_path
    from ugp.whathow.experiments.directory import ExperimentDirectory

    directories = [resolve_persistent_path(directory) for directory in arguments.directories]
    out = resolve_persistent_path(arguments.out) if arguments.out else directories[0]
    if any(ExperimentDirectory(directory).is_initialized for directory in directories):
        from ugp.whathow.experiments.report import write_report

        _print_report(out, write_report(directories, out))
    else:
        from ugp.storage.trust import list_untrusted_directories
        from ugp.study import report
        from ugp_envs.import_guard import IMPORT_GUARD

        untrusted = list_untrusted_directories([] if arguments.trust_code else directories)
        with IMPORT_GUARD.block(untrusted):
            _print_report(out, report.write_report(directories, out)[0])


def _print_report(directory: Path, summary: "Table") -> None:
    from ugp.reporting.scores import print_table

    print_table(f"Wrote {directory / 'report.html'}", summary.headings, summary.rows)
