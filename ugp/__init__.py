"""The Universal Game Player: multi-task and continual reinforcement learning on Ray.

These names are the Python API. Each is imported when first used, so `import ugp` is instant.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# A checkout, such as a Ray job's working directory, uses its own copy of `ugp_envs`.
_ENVS_DIRECTORY = Path(__file__).parent.with_name("envs")
if (_ENVS_DIRECTORY / "ugp_envs").is_dir():
    sys.path.insert(0, str(_ENVS_DIRECTORY))

if TYPE_CHECKING:
    from ugp.api import (
        StudyResult,
        TrainingResult,
        continue_from,
        evaluate,
        export,
        load,
        load_results,
        run_study,
        train,
        watch,
    )
    from ugp.continual.retention import Retention
    from ugp.data.reservoir import Quota
    from ugp.errors import BadInputError, FailedError
    from ugp.objectives.objective import LossTerms, Objective
    from ugp.reporting.callbacks import MetricsEvent
    from ugp.reporting.scores import Score
    from ugp.sampling.trained_agent import TrainedAgent
    from ugp_envs.handler import Handler, Outcome

__all__ = [
    "BadInputError",
    "FailedError",
    "Handler",
    "LossTerms",
    "MetricsEvent",
    "Objective",
    "Outcome",
    "Quota",
    "Retention",
    "Score",
    "StudyResult",
    "TrainedAgent",
    "TrainingResult",
    "continue_from",
    "evaluate",
    "export",
    "load",
    "load_results",
    "run_study",
    "train",
    "watch",
]
_MODULES = {
    "BadInputError": "ugp.errors",
    "FailedError": "ugp.errors",
    "Handler": "ugp_envs.handler",
    "MetricsEvent": "ugp.reporting.callbacks",
    "LossTerms": "ugp.objectives.objective",
    "Objective": "ugp.objectives.objective",
    "Outcome": "ugp_envs.handler",
    "Quota": "ugp.data.reservoir",
    "Retention": "ugp.continual.retention",
    "Score": "ugp.reporting.scores",
    "TrainedAgent": "ugp.sampling.trained_agent",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'ugp' has no attribute {name!r}")
        return getattr(import_module(_MODULES.get(name, "ugp.api")), name)

    def __dir__() -> list[str]:
        return __all__
