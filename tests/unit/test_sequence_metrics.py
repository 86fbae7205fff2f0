"""The metrics of whole sequences, their statistics and their report, against worked values."""

import csv

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.test_study_metrics import make_stage
from ugp.reporting.latex import format_tabular
from ugp.sampling.baselines import BaselineScores
from ugp.sampling.episodes import EpisodeResult
from ugp.study import report
from ugp.study.measuring import Measurements
from ugp.study.results import Arm
from ugp.study.sequence_metrics import SequenceMeasurements, to_performance
from ugp.study.statistics import estimate_iqm, estimate_probability_of_improvement
from ugp.study.tables import format_seeds

TASKS = A, B, C = "CartPole-v1", "Acrobot-v1", "MountainCar-v0"
# The scores after each phase. A shared head has scores on the tasks that it has not seen.
MATRIX = [{A: 0.8, B: 0.2, C: 0.1}, {A: 0.9, B: 1.0, C: 0.3}, {A: 0.4, B: 0.6, C: 0.8}]


def make_phase(name, trained, known, scores, retention=None):
    stage = make_stage(name, [trained], [dict.fromkeys(known, (None, 0))] * 2, retention)
    for run in stage.runs.values():
        run.evaluations = {task: {10: [EpisodeResult(0, scores[task], 1)]} for task in scores}
        run.baselines = dict.fromkeys(known, BaselineScores(0, 0, 30, 0))
    return stage


@pytest.fixture(scope="module")
def arms():
    stages = [
        make_phase(f"phase {n}", TASKS[n], TASKS[: n + 1], MATRIX[n], "none" if n else None)
        for n in range(3)
    ]
    swept = {"phase_names": TASKS, "swept_settings": {"reuse": 2}}
    return [
        Arm(name="=a_1", stages=tuple(stages), **swept),
        Arm(name="scratch", stages=(make_phase("scratch", B, [B], {B: 0.4}),)),
    ]


@pytest.mark.parametrize(
    ("metric", "task", "index", "expected"),
    [
        ("average_performance", "", 1, (0.9 + 1) / 2),
        ("average_performance", "", 2, (0.4 + 0.6 + 0.8) / 3),
        ("average_forgetting", "", 2, (0.5 + 0.4) / 2),
        ("backward_transfer", "", 2, (-0.4 - 0.4) / 2),
        ("cw_forward_transfer", B, 1, (0.5 - 0.2) / (1 - 0.2)),
        ("cora_forgetting", A, 1, 10 * -0.1 / 0.9),
        ("cora_forgetting", B, 2, 4),
        ("cora_forgetting", "", 2, (-1 / 0.9 + 5 / 0.9 + 4) / 3),
        ("cora_transfer", B, 0, 2),
        ("cora_transfer", C, 1, 10 * 0.2 / 0.8),
    ],
)
def test_a_metric_has_its_worked_value(arms, metric, task, index, expected):
    values = SequenceMeasurements(Measurements(arms)).get(arms[0], metric, task, index)
    assert values == pytest.approx({0: expected, 1: expected})


def test_atari_performance_is_human_normalised():
    assert to_performance("Pong", 14.6) == 1 and to_performance(A, 14.6) == 14.6


def test_a_report_has_latex_pdf_and_a_csv_that_pivots(arms, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "read_arms", lambda _: (arms, {}, []))
    monkeypatch.setattr(report, "complete_results", lambda *_: [])
    summary, _ = report.write_report([], tmp_path)
    assert (summary.headings[-1], summary.rows[0][-1]) == (
        "Average performance",
        "0.60 (0.60; 0.60)",
    )
    page, files = (tmp_path / "report.html").read_text(), tmp_path / "report-files"
    assert page.index("<figure>") < page.index("<table>")
    assert page.count("<table>") == len(list(files.glob("*.tex")))
    assert page.count("<figure>") == len(list(files.glob("*.pdf")))
    assert (files / "sequence.pdf").read_bytes().startswith(b"%PDF")
    assert r"=a\_1 & 0.60 & 0.60 (0.60; 0.60)" in (files / "performance.tex").read_text()
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    keys = {(row["method"], row["phase"], row["reuse"]) for row in rows}
    assert keys == {*(("'=a_1", task, "2") for task in TASKS), ("scratch", "scratch", "")}


def test_latex_cells_stay_text():
    _, _, header, _, row, *_ = format_tabular([r"\input{x}", "5%"], [["[a]", "1 ± 2"]], 1).split(
        "\n"
    )
    assert header == r"\textbackslash{}input\{x\} & 5\% \\"
    assert row == r"{[}a] & 1 $\pm$ 2 \\"


def test_few_seeds_are_shown_instead_of_an_interval():
    assert format_seeds({1: 7.2, 0: -1.9}, "retention") == "265% (-190%; 720%)"
    assert format_seeds(dict(enumerate([1, 2, 3, 4, 5]))) == "3.00 ± 1.96"
    assert estimate_iqm(np.ones((3, 4))).interval is None


def test_a_mean_that_rounds_to_zero_has_no_sign():
    by_seed = dict(enumerate([-0.1, 0.1, 0, 0, -0.001]))
    assert format_seeds(by_seed) == "0.00 ± 0.09"
    assert format_seeds(by_seed, "retention") == "0% ± 9%"


def test_the_iqm_drops_a_quarter_at_each_end_and_resamples_within_tasks():
    assert estimate_iqm(np.array([[-90, 1, 2, 0], [3, 6, 70, 80]])).value == 3
    constant_by_task = np.repeat([[0], [1], [2], [9]], 5, 1)
    assert estimate_iqm(constant_by_task) == (1.5, (1.5, 1.5))


def test_the_iqms_interval_covers_the_true_value():
    samples = np.random.default_rng(0).normal(size=(100, 4, 10))
    intervals = np.array([estimate_iqm(sample).interval for sample in samples])
    assert 0.85 <= np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) < 1


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 6))
def test_the_probability_of_improvement_is_mann_whitneys_statistic(seed, count, other_count):
    rng = np.random.default_rng(seed)
    ours, theirs = rng.integers(4, size=(3, count)), rng.integers(4, size=(3, other_count))
    expected = scipy.stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / count / other_count
    assert estimate_probability_of_improvement(ours, theirs).value == pytest.approx(expected)
