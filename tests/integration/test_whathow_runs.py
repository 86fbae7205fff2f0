"""`ugp whathow` on a real Ray cluster, and its output directories."""

import json
import math
import re
import shutil
import signal
from functools import cache

import numpy as np
import pytest

from benchmarks.processes import CHECKOUT, Command
from tests import runs
from tests.experiments import make_cifar_batch, make_digits, write_mnist
from ugp.cli.main import main
from ugp.whathow.experiments.chunks import run_chunk
from ugp.whathow.experiments.directory import ExperimentDirectory
from ugp.whathow.experiments.planning import get_experiment_config, parse_request, plan_trials
from ugp.whathow.experiments.progress import TrialProgress
from ugp.whathow.experiments.settings import EXPERIMENTS

SMOKE_SCRIPT = """
import json, sys
from ugp.cli.main import main
from ugp.whathow.experiments import data
data.MNIST_SHA256 = json.loads(sys.argv[1])
sys.exit(main(["whathow", sys.argv[2], "--preset=smoke", "--data-dir=.", "--device=cpu"]))
"""
SHORT_CHUNKS_SCRIPT = """
from ugp.cli.main import run
from ugp.whathow.experiments import runner
runner._CHUNK_SECONDS, runner._CHUNK_TIMEOUT_SECONDS = 0.2, 6
run()
"""


@pytest.fixture(scope="module")
def run_smoke(tmp_path_factory):
    """Return a function that runs an experiment's smoke preset once, and returns its directory."""
    working_directory = tmp_path_factory.mktemp("smoke")
    (working_directory / "data_batch_1.bin").write_bytes(make_cifar_batch())
    checksums = json.dumps(write_mnist(working_directory, make_digits()))

    @cache
    def run_experiment(name):
        command = Command("python", "-c", SMOKE_SCRIPT, checksums, name, cwd=working_directory)
        try:
            assert command.wait() == 0, command.stderr
        finally:
            command.kill()
        return working_directory / "runs" / f"whathow-{name}-smoke"

    return run_experiment


@pytest.fixture
def stored_directory(tmp_path):
    return shutil.copytree(CHECKOUT / "tests" / "stored" / "whathow-1", tmp_path / "old")


def read_scores(directory):
    return {
        (row["method"], row["metric"]): float(row["value"]) for row in runs.read_results(directory)
    }


def read_report(directory):
    return re.sub("(<[^>]*>)+", "|", (directory / "report.html").read_text())


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n == "label-permuted" else pytest.mark.slow) for n in EXPERIMENTS],
)
def test_smoke_preset_scores_every_method_and_reports_deviations(run_smoke, name):
    scores, config = read_scores(run_smoke(name)), get_experiment_config(name)
    for method in config["methods"]:
        assert all(
            (method, metric) in scores for metric in config["metrics"].keys() - {"fid", "is"}
        )
    page = read_report(run_smoke(name))
    assert "|seeds|1|5|" in page
    assert f"|iterations|{config['presets']['smoke']['iterations']:,}|" in page
    assert all(cell in page for row in config.get("published", {}).values() for cell in row)
    assert "<img" in (run_smoke(name) / "report.html").read_text()
    curves = runs.read_curves(run_smoke(name))
    assert len(curves[f"final/{next(iter(config['metrics']))}"]) == len(config["methods"])


def test_whathow_recalls_conflicting_tasks(run_smoke):
    scores = read_scores(run_smoke("label-permuted"))
    assert scores["whathow", "few_shot"] > 80 > 55 > scores["whathow", "zero_shot"]


@pytest.mark.slow
def test_methods_learn_in_other_experiments(run_smoke):
    assert read_scores(run_smoke("split"))["joint", "accuracy"] > 95
    assert min(read_scores(run_smoke("permuted")).values()) > 60
    assert read_scores(run_smoke("sine"))["whathow", "unseen_mse"] < 2.5, (
        "the best MSE without a context is 3.01"
    )
    assert "|training images|8,334|50,000|" in read_report(run_smoke("cifar10"))


@pytest.mark.slow
def test_trial_result_is_unchanged_by_worker_failures_and_sigterm(start, tmp_path):
    directory = ExperimentDirectory(tmp_path / "run")
    flags = {"methods": "sgd", "seeds": 1, "device": "cpu"}
    _, (spec,) = plan_trials(parse_request("sine", flags, {"tasks": 4, "iterations": 2500}), None)
    arguments = ["python", "-c", SHORT_CHUNKS_SCRIPT, "whathow", "sine", "--run-dir=run"]
    arguments += [f"--{name}={value}" for name, value in flags.items()]
    command = start(*arguments, "--tasks=4", "--iterations=2500")
    command.wait_for(lambda: directory.read_trial(spec).step)
    command.wait_for(lambda: command.find_workers("_run_job"))[0].kill()
    step_at_kill = directory.read_trial(spec).step
    command.wait_for(lambda: directory.read_trial(spec).step > step_at_kill)
    command.wait_for(lambda: command.find_workers("_run_job"))[0].suspend()
    command.wait_for(lambda: "timed out after" in command.stderr)
    command.process.send_signal(signal.SIGTERM)
    assert command.wait() == 143 and not directory.read_trial(spec).has_ended

    assert (resumed := start(*arguments)).wait() == 0, resumed.stderr
    uninterrupted, ended = (
        run_chunk(spec, {}, TrialProgress(), math.inf, "cpu"),
        directory.read_trial(spec),
    )
    assert ended.scores == uninterrupted.scores
    np.testing.assert_equal(ended.arrays, uninterrupted.arrays)
    assert [step for step, _ in runs.read_curves(directory.path)["loss"]] == list(
        range(50, 10_001, 50)
    )


def test_report_reproduces_stored_results_and_counts_diverged_seeds(stored_directory, capsys):
    before = (stored_directory / "results.csv").read_text()
    (stored_directory / "results.csv").unlink()
    assert main(["report", str(stored_directory)]) == 0
    assert (stored_directory / "results.csv").read_text() == before
    assert read_scores(stored_directory)["sgd", "diverged"] == 1
    assert re.search(r"sgd +2 +1 diverged", capsys.readouterr().out)
    assert "sgd diverged on seed" in read_report(stored_directory)
    values = [
        float(row["value"])
        for row in runs.read_results(stored_directory)
        if (row["method"], row["metric"]) == ("reptile", "seen_mse")
    ]
    assert f"|reptile|2|{np.mean(values):.2f} ± {np.ptp(values) / 2:.2f}|" in read_report(
        stored_directory
    )


def test_stored_trial_resumes(stored_directory):
    directory = ExperimentDirectory(stored_directory)
    spec = directory.read_plan().get_spec("whathow", 0)
    assert 0 < (before := directory.read_trial(spec)).fraction_done < 1
    assert run_chunk(spec, {}, before, math.inf, "cpu").scores["seen_mse"] < 10


def test_finished_trials_are_skipped_without_starting_ray(stored_directory, refusal, capsys):
    before = runs.take_snapshot(stored_directory / "trials")
    assert (
        main(["whathow", "Sine", "--methods", "SGD,Reptile", "--run-dir", str(stored_directory)])
        == 0
    )
    assert runs.take_snapshot(stored_directory / "trials") == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("whathow", "EXPERIMENT"),
        ("whathow sin", "the nearest is sine"),
        ("whathow sine --methods ewc", "only sgd, bgd, reptile, whathow"),
        ("whathow sine --methods ,", "at least one method"),
        ("whathow sine --preset huge", "preset"),
        ("whathow sine --seeds 0", "seeds"),
        ("whathow sine --methods sgd --sigma 1", "sigma is not a setting of sgd"),
        ("whathow sine --inner-rate nan", "inner_rate"),
        ("whathow split --tasks 6", "tasks must be at most 5"),
        ("whathow split --data-dir nowhere", "nowhere"),
        ("whathow split --data-dir .", "has no train-images"),
        ("whathow cifar10 --inception-images 1", "at least 20"),
        ("whathow split --run-dir old", "experiment is sine, not split"),
        ("whathow sine --run-dir old --preset paper", "preset is smoke, not paper"),
        ("whathow sine --run-dir old --width 9", "width is 4, not 9"),
        ("study --run-dir old", "no study.json"),
        ("train --run-dir old", "no checkpoint"),
        ("report old .", "must be the only directory"),
    ],
)
def test_invalid_arguments_are_rejected(stored_directory, refusal, line, cause):
    assert cause in refusal(line)


def test_corrupted_trial_error_names_the_file(stored_directory, refusal):
    path = stored_directory / "trials" / "sgd" / "seed-0.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert f"{path} is damaged" in refusal("whathow sine --run-dir old")


def test_added_method_inherits_stored_overrides(stored_directory):
    request = parse_request("sine", {"methods": "bgd"}, {})
    plan, specs = plan_trials(request, ExperimentDirectory(stored_directory).read_plan())
    assert specs[0].settings.width == 4 and len(plan.seeds) == 4


@pytest.mark.parametrize(
    ("experiment", "requested_device", "device"),
    [("sine", "auto", "cpu"), ("sine", "cuda", "cuda"), ("cifar10", "auto", "auto")],
)
def test_sine_uses_gpu_only_when_requested(experiment, requested_device, device):
    assert parse_request(experiment, {"device": requested_device}, {}).selection.device == device
