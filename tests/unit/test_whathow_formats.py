"""The stored keys of `whathow.json` and of trial files, which must stay those of format 1."""

from pathlib import Path

import pytest

from tests.experiments import make_tiny_data, make_tiny_spec
from ugp.storage.tensor_file import read_tensor_file
from ugp.whathow.experiments.chunks import run_chunk
from ugp.whathow.experiments.directory import ExperimentDirectory
from ugp.whathow.experiments.planning import parse_request
from ugp.whathow.experiments.progress import TrialProgress

STORED = ExperimentDirectory(Path(__file__).parent.parent / "stored" / "whathow-1")


def test_plan_round_trips_to_identical_json(tmp_path):
    ExperimentDirectory(tmp_path).write_plan(STORED.read_plan())
    assert (tmp_path / "whathow.json").read_text() == (STORED.path / "whathow.json").read_text()


def test_trial_round_trips_to_identical_metadata(tmp_path):
    spec = STORED.read_plan().get_spec("whathow", 0)
    ExperimentDirectory(tmp_path).write_trial(spec, STORED.read_trial(spec))
    written, stored = (
        read_tensor_file(root / "trials/whathow/seed-0.safetensors", 1, "")[0]
        for root in (tmp_path, STORED.path)
    )
    assert written == stored


@pytest.mark.parametrize(
    ("experiment", "method", "expected"),
    [
        ("split", "si", {"adam", "anchor", "importance", "model", "path"}),
        ("split", "dgr", {"adam", "generator", "model", "old_decoder", "task", "teacher"}),
        ("gaussians", "whgan", {"adam", "discriminator", "exhibits", "model"}),
    ],
)
def test_unfinished_trial_has_stored_key_prefixes(experiment, method, expected):
    progress = run_chunk(
        make_tiny_spec(experiment, method), make_tiny_data(experiment), TrialProgress(), 0, "cpu"
    )
    assert {key.split("/")[0] for key in progress.arrays} == expected


def test_default_directory_hash_is_stable():
    request = parse_request("sine", {"preset": "smoke"}, {"batch": 9, "iterations": "1k"})
    assert request.default_directory == Path("runs/whathow-sine-smoke-42205dc2")
