"""What the driver learns of a retention method without importing torch."""

import subprocess
import sys
from typing import get_args

import pytest

from tests.learners import make_continued_pair, make_pair, make_settings, train
from ugp.config.schema import FIRST_PHASE_METHODS, MethodName
from ugp.continual.registry import describe_method, list_required_tasks

BUDGET = {"envs": 1, "steps": 16, "batch_size": 16, "reuse": 1}
OPTIONS = BUDGET | {"recall_steps": 8, "fisher_states": 2}


def test_the_registry_does_not_import_torch():
    code = "import sys, ugp.continual.registry; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"retention": "ewc", "ewc_lambda": 1}, "ewc at λ = 1"),
        ({"retention": "online-ewc", "ewc_lambda": 0.5}, "online-ewc at λ = 0.5"),
        ({"retention": "clear"}, "clear"),
        ({"retention": "my:Method", "retention_options": {"size": 10.0}}, "my:Method, size = 10"),
    ],
)
def test_a_description_has_the_methods_strength_and_options(changes, expected):
    assert describe_method(make_settings().model_copy(update=changes)) == expected


@pytest.mark.parametrize("method", get_args(MethodName))
@pytest.mark.parametrize("keeps_method", [True, False])
def test_the_required_tasks_are_those_that_the_method_requests(method, keeps_method):
    is_recording = method in FIRST_PHASE_METHODS
    first_method, previous_method = method if is_recording else "none", method
    if not (keeps_method or is_recording):
        previous_method = "lwf"
    first = train(*make_pair(tasks=["CartPole-v1"], retention=first_method, **BUDGET)).checkpoint
    pair = make_continued_pair(first, tasks=["Acrobot-v1"], retention=previous_method, **OPTIONS)
    second = train(*pair).checkpoint
    _, learner = make_continued_pair(second, tasks=["MountainCar-v0"], retention=method, **OPTIONS)
    both = ["CartPole-v1", "Acrobot-v1"]
    expected = dict.fromkeys(
        ["clear", "online-ewc", "mas", "progress-compress"], both[keeps_method:]
    )
    expected = (expected | {"ewc": both}).get(method, [])
    assert list_required_tasks(learner.create_checkpoint().settings, second) == expected
    assert list(learner.get_recall_quotas()) == expected
