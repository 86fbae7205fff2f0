"""The CSV logs of a run directory."""

import csv
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ugp.errors import BadInputError
from ugp.storage.atomic_io import replace_atomically
from ugp.storage.records import EpisodeRecord, StreamRecord

RECENT_EPISODE_COUNT = 100


class EvaluationRecord(NamedTuple):
    """A row of `evaluations.csv`. The last two fields are None in rows of earlier releases."""

    task: str
    step: int
    seconds: float
    score: float
    length: int
    episode: int | None = None  # the index, which determines the episode's seed
    truncated: int | None = None  # 1 if ugp cut the episode short


class FailureRecord(NamedTuple):
    """A row of `evaluation_failures.csv`: an episode that has no score."""

    task: str
    step: int
    episode: int
    error: str


def _parse_optional_int(text: str) -> int | None:
    return int(text) if text else None


# The columns of each file in the order of its record's fields, with their parsers.
EPISODE_COLUMNS = {"task": str, "step": int, "seconds": float, "score": float, "length": int}
EVALUATION_COLUMNS = EPISODE_COLUMNS | dict.fromkeys(["episode", "truncated"], _parse_optional_int)
_FAILURE_COLUMNS = {"task": str, "step": int, "episode": int, "error": str}


class CsvLog[Record: (EpisodeRecord, EvaluationRecord, FailureRecord, StreamRecord)]:
    """An append-only CSV file whose rows have a `step`."""

    def __init__(
        self, path: Path, record_type: type[Record], columns: Mapping[str, Callable[[str], Any]]
    ) -> None:
        self._path, self._columns = path, columns
        self._record_type: type[Record] = record_type

    def read(self) -> Iterator[Record]:
        if not self._path.exists():
            return
        names = list(self._columns)
        with self._path.open(newline="", encoding="utf-8-sig") as file:
            # A last line without its terminator was cut short by a crash.
            rows = csv.reader(line for line in file if line.endswith(("\n", "\r")))
            try:
                if (header := next(rows, names)) not in (names, names[: len(EPISODE_COLUMNS)]):
                    raise ValueError(f"the header is not {','.join(names)}")
                parsers = [self._columns[name] for name in header]
                for row in filter(None, rows):
                    values = (parse(cell) for parse, cell in zip(parsers, row, strict=True))
                    yield self._record_type(*values)
            except (ValueError, csv.Error) as error:
                raise BadInputError(f"{self._path}, line {rows.line_num}: {error}") from error

    def truncate_after(self, step: int) -> None:
        """Rewrite the file without the rows after `step`, which a resumed run will repeat."""
        with replace_atomically(self._path) as temporary:
            self._write(temporary, (record for record in self.read() if record.step <= step))

    def append(self, records: Sequence[Record], *, sync: bool = False) -> None:
        """With `sync`, return only once the rows are on disk."""
        self._write(self._path, records, sync)

    def _write(self, path: Path, records: Iterable[Record], sync: bool = False) -> None:
        with path.open("a" if path == self._path else "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not file.tell():
                writer.writerow(self._columns)
            writer.writerows(records)
            if sync:
                file.flush()
                os.fsync(file.fileno())


class EpisodeLog(CsvLog[EpisodeRecord]):
    """`episodes.csv`, with each task's latest training episodes in `recent`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, EpisodeRecord, EPISODE_COLUMNS)
        self.recent: dict[str, deque[EpisodeRecord]] = defaultdict(
            lambda: deque(maxlen=RECENT_EPISODE_COUNT)
        )

    def compute_recent_means(self) -> dict[str, float]:
        return {
            task: fmean(e.score for e in recent) for task, recent in sorted(self.recent.items())
        }

    def load_recent(self, step: int) -> None:
        """Fill `recent` from the rows up to `step`."""
        for record in self.read():
            if record.step <= step:
                self.recent[record.task].append(record)

    def append(self, records: Sequence[EpisodeRecord], *, sync: bool = False) -> None:
        super().append(records, sync=sync)
        for record in records:
            self.recent[record.task].append(record)


def open_evaluation_log(path: Path) -> CsvLog[EvaluationRecord]:
    return CsvLog(path, EvaluationRecord, EVALUATION_COLUMNS)


def open_stream_log(path: Path) -> CsvLog[StreamRecord]:
    return CsvLog(path, StreamRecord, {"task": str, "step": int, "visit": int, "head": int})


def open_failure_log(path: Path) -> CsvLog[FailureRecord]:
    return CsvLog(path, FailureRecord, _FAILURE_COLUMNS)
