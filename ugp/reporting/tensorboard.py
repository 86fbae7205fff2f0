"""TensorBoard event files."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ugp.reporting.callbacks import MetricsListener

_RECORD_HEADER = struct.Struct("<QI")  # a TFRecord starts with its length and that length's CRC
_RECORD_FOOTER_BYTES = 4


class TensorBoardWriter:
    """Removes the events after `step`, then appends. `config` is written with the first event."""

    def __init__(
        self,
        directory: Path,
        step: int,
        config: str | None = None,
        listener: MetricsListener | None = None,
    ) -> None:
        for events in directory.glob("events.out.tfevents.*"):
            _truncate_events(events, step)
        self._writer = EventFileWriter(str(directory))
        self._config, self._listener = config, listener

    def write(self, step: int, values: Mapping[str, float]) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        summary = Summary(value=points)
        if self._config:
            indented = "".join(f"    {line}\n" for line in self._config.splitlines())
            summary.value.extend(text_pb("settings", indented).value)
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()
        self._config = None
        if self._listener:
            self._listener(step, values)

    def close(self) -> None:
        self._writer.close()


def _truncate_events(path: Path, step: int) -> None:
    """Truncate the file at its first event after `step`, or at an incomplete record."""
    size, offset = path.stat().st_size, 0
    with path.open("rb") as file:
        while offset + _RECORD_HEADER.size <= size:
            length, _ = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            end = file.tell() + length + _RECORD_FOOTER_BYTES
            try:
                if end > size or not length or Event.FromString(file.read(length)).step > step:
                    break
            except DecodeError:
                break
            offset = file.seek(end)
    if offset < size:
        os.truncate(path, offset)
