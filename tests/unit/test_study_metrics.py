"""A study's metrics, notes and verdicts, against worked values."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from tests.learners import make_settings
from ugp.sampling.baselines import BaselineScores
from ugp.sampling.episodes import EpisodeResult
from ugp.storage.checkpoint import Counters
from ugp.storage.identity import RunIdentity
from ugp.study import tables
from ugp.study.measuring import Measurements
from ugp.study.metrics import (
    compute_mean_height,
    compute_paired_difference,
    has_margin_over_random,
    normalize_gain,
)
from ugp.study.results import Arm, RunResult, Stage
from ugp.study.schema import Claim
from ugp.study.sequence_metrics import SequenceMeasurements

BASELINE = BaselineScores(random=100, best=200, episodes=30, random_std=10)


def test_retention_of_the_papers_own_scores():
    assert normalize_gain(547.5, 533.95, 148) == pytest.approx(1.035, abs=1e-3)
    assert normalize_gain(439.4, 533.95, 148) == pytest.approx(0.755, abs=1e-3)


@given(seed=st.integers(0, 1000), shift=st.floats(-1, 3), count=st.integers(2, 40))
def test_the_margin_over_random_is_welchs_test(seed, shift, count):
    rng = np.random.default_rng(seed)
    scores, random = rng.normal(shift, 2, count), rng.normal(0, 1, 30)
    baseline = BaselineScores(random.mean(), 0, 30, random.std(ddof=1))
    test = scipy.stats.ttest_ind(scores, random, equal_var=False, alternative="greater")
    assert has_margin_over_random(scores.tolist(), baseline) == (test.pvalue < 0.001)


def test_the_area_under_a_curve():
    curve = np.array([[2, 10], [4, 30], [8, 10]])
    assert compute_mean_height(curve, 10) == (2 * 10 + 2 * 20 + 4 * 20 + 2 * 10) / 10
    assert compute_mean_height(curve, 3) == (2 * 10 + 15) / 3


@given(st.lists(st.integers(1, 1000), min_size=1, unique=True), st.integers(1, 2000))
def test_the_area_under_a_flat_curve_is_its_height(steps, last_step):
    curve = np.array([(step, 7) for step in sorted(steps)])
    assert compute_mean_height(curve, last_step) == pytest.approx(7)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ({0: 5, 1: 106, 2: 207}, "higher"),  # 6 ± 4.303 · 1 / √3
        ({0: 1, 1: 102, 2: 203}, "within the noise"),  # 2 ± 2.48
        ({0: -5, 1: 94, 2: 193}, "lower"),
        ({0: 99, 7: 0}, "one seed cannot tell"),
    ],
)
def test_differences_are_paired_by_seed(values, verdict):
    difference = compute_paired_difference(values, {0: 0, 1: 100, 2: 200})
    assert difference.verdict == verdict
    assert difference.margin == (pytest.approx(2.484, abs=1e-3) if len(values) == 3 else None)


def make_episodes(mean):
    return [EpisodeResult(0, mean - 1, 1), EpisodeResult(1, mean + 1, 1)]


def make_stage(name, tasks, seeds, retention=None, midpoint=100, planned_count=2):
    """`seeds` has, for each seed, each task's score before (or None) and at step 10."""
    source = {"source": "earlier", "retention": retention} if retention else {}
    runs = {
        seed: RunResult(
            path=Path(name),
            settings=make_settings(tasks=tasks, seed=seed, steps=10, evaluated="all", **source),
            identity=RunIdentity(requested={}),
            counters=Counters(steps=10),
            env_count=8,
            finished=True,
            specs=dict.fromkeys(scores),
            evaluations={
                task: {5: make_episodes(midpoint), 10: make_episodes(final)}
                for task, (_, final) in scores.items()
            },
            origin=None,
            agent=None,
            before={task: make_episodes(first) for task, (first, _) in scores.items() if first},
            baselines=dict.fromkeys(scores, BASELINE),
        )
        for seed, scores in enumerate(seeds)
    }
    return Stage(name=name, description="", runs=runs, planned_seeds=list(range(planned_count)))


@pytest.fixture(scope="module")
def measurements():
    def after_phoenix(pong, qbert, phoenix, qbert_before=1100):
        return {"Pong": (500, pong), "Qbert": (qbert_before, qbert), "Phoenix": (None, phoenix)}

    both = {"Pong": (None, 500), "Qbert": (None, 1100)}
    first = make_stage("first", ["Pong", "Qbert"], [both] * 2)
    scratch = make_stage("scratch", ["Phoenix"], [{"Phoenix": (None, 900)}] * 2, midpoint=300)
    forgotten = [after_phoenix(100, 300, 1000), after_phoenix(140, 200, 1200)]
    retained = [after_phoenix(400, 1100, 800), after_phoenix(420, 1050, 1000)]
    unlearned = [after_phoenix(300, 150, 900, 103), after_phoenix(300, 600, 900)]
    none = make_stage("none", ["Phoenix"], forgotten, "none", midpoint=350)
    ewc = make_stage("ewc", ["Phoenix"], retained, "ewc", midpoint=200)
    lwf = make_stage("lwf", ["Phoenix"], unlearned, "lwf")
    revisit = {"Pong": (None, 900), "Qbert": (1100, 600), "Phoenix": (150, 125)}
    again = make_stage("again", ["Pong"], [revisit], "ewc")
    none.runs[1].evaluations["Pong"][5].append(EpisodeResult(2, 0, 9, is_cut=True))
    none.runs[1].baselines["Pong"] = BASELINE._replace(truncated=3)
    arms = [(scratch,), (first, none), (first, ewc), (first, lwf), (first, ewc, again)]
    return Measurements([Arm(name=stages[-1].name, stages=stages) for stages in arms])


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (("ewc", 0, "Pong", "forgetting"), 100),
        (("ewc", 0, "Pong", "retention"), 300 / 400),
        (("ewc", 0, "", "retention"), (0.75 + 1) / 2),
        (("none", 1, "", "retention"), (40 / 400 + 100 / 1000) / 2),
        (("ewc", 0, "", "new_gain"), 700 / 1000),
        # The mean heights are (100 + 2·midpoint + final) / 4: 450, 375, and 400 from scratch.
        (("none", 0, "", "forward_transfer"), 50 / 800),
        (("ewc", 1, "", "forward_transfer"), -25 / 800),
        (("again", 0, "Qbert", "retention"), 500 / 1000),
        (("again", 0, "Phoenix", "retention_below_best_baseline"), 1),
        (("again", 1, "", "score_excluded_unfinished"), 1),
        (("none", 1, "Pong", "curve_truncated_episodes"), 1),
        (("none", 1, "Pong", "baseline_truncated_episodes"), 3),
        (("lwf", 0, "Qbert", "retention"), None),
        (("lwf", 0, "Qbert", "retention_excluded_no_margin"), 1),
        (("lwf", 0, "", "retention"), 200 / 400),
    ],
)
def test_the_rows_of_a_worked_study(measurements, key, expected):
    rows = (row for row in measurements.list_rows() if row.phase == row.method)
    values = {(row.method, row.seed, row.task, row.metric): row.value for row in rows}
    assert values.get(key) == pytest.approx(expected)


def test_a_value_with_an_exclusion_or_a_note_is_marked(measurements):
    summary = tables.build_summary(measurements, SequenceMeasurements(measurements))
    marked = {row[0]: row[1].endswith("†") for row in summary.rows}
    assert marked == {"none": False, "ewc": False, "lwf": True, "again": True}
    assert ["lwf", "Qbert", "retention"] in [r[:3] for r in tables.build_notes(measurements).rows]


@pytest.mark.parametrize(
    ("metric", "arm", "above", "verdict"),
    [
        ("retention", "ewc", ["none"], "Supported."),
        ("new_score", "ewc", ["none"], "Contradicted."),
        ("retention", "none", ["none"], "Not shown: the differences are within the noise."),
        ("retention", "ewc", ["none", "again"], "Undecided: it takes at least two finished seeds."),
    ],
)
def test_a_claim_gets_the_verdict_of_its_weakest_comparison(
    measurements, metric, arm, above, verdict
):
    claim = Claim(text="", metric=metric, arms=arm, above=above)
    assert tables.assess_claim(measurements, claim, "")[0] == verdict
