"""The CSV files of a run or a study as pandas DataFrames."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ugp.errors import BadInputError
from ugp.storage.logs import EPISODE_COLUMNS, EVALUATION_COLUMNS, EpisodeLog, open_evaluation_log
from ugp.storage.run_directory import RunDirectory
from ugp.study.directory import StudyDirectory

_TEXT_COLUMNS = ("method", "phase", "task", "metric")


class Results:
    """The tables of a run or study directory, each read on first use.

    For a study, `episodes` and `evaluations` have the runs of its present plan, with the further
    columns `phase` and `seed`.
    """

    def __init__(self, path: Path) -> None:
        self.path, study = path, StudyDirectory(path)
        if study.is_initialized:
            plan = study.read_plan()
            self._runs = [
                ({"phase": plan.get_label(phase), "seed": seed}, study.get_run_path(phase, seed))
                for phase, _ in plan.list_phases()
                for seed in plan.seeds
            ]
        elif RunDirectory(path).is_initialized:
            self._runs = [({}, path)]
        else:
            raise BadInputError(f"{path} contains no study and no run")

    @cached_property
    def episodes(self) -> pd.DataFrame:
        return self._concatenate(lambda run: EpisodeLog(run.episodes).read(), EPISODE_COLUMNS)

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        return self._concatenate(
            lambda run: open_evaluation_log(run.evaluations).read(), EVALUATION_COLUMNS
        )

    @cached_property
    def measurements(self) -> pd.DataFrame:
        """`results.csv`. The `task` of a mean over tasks is the empty string."""
        if not (path := self.path / "results.csv").exists():
            raise BadInputError(f"{path} does not exist; `ugp report {self.path}` writes it")
        frame = pd.read_csv(path, dtype=dict.fromkeys(_TEXT_COLUMNS, str), keep_default_na=False)
        for column in _TEXT_COLUMNS:  # removes the quote that protects spreadsheets
            frame[column] = frame[column].str.replace(r"^'(\s*[=+@-])", r"\1", regex=True)
        return frame

    def _concatenate(
        self, read_rows: Callable[[RunDirectory], Iterable[Any]], columns: Iterable[str]
    ) -> pd.DataFrame:
        rows = [
            (*labels.values(), *row)
            for labels, path in self._runs
            for row in read_rows(RunDirectory(path))
        ]
        return pd.DataFrame(rows, columns=[*self._runs[0][0], *columns])
