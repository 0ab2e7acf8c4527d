"""Writes TensorBoard's event files, with no thread, so that a checkpoint knows exactly what is on disk."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

PATTERN = "events.out.tfevents.*"
OWN_PATTERN = f"{PATTERN}.rl_torch"


class EventFile:
    """`first_step` tells a TensorBoard that is already open to drop what it has read from there on."""

    def __init__(self, directory: Path, first_step: int = 0) -> None:
        # TensorBoard reads files in the order of their names, and a run may resume under an earlier clock.
        timestamps = [int(path.name.split(".")[3]) for path in directory.glob(OWN_PATTERN)]
        timestamp = max(time.time_ns() // 1000, max(timestamps, default=0) + 1)
        self.path = directory / f"events.out.tfevents.{timestamp}.rl_torch"
        self.file = self.path.open("xb")
        self._records = RecordWriter(self.file)
        self.write_event(file_version="brain.Event:2")
        self.write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write_event(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def write_scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.write_event(step=step, summary=Summary(value=scalars))

    def write_image(self, step: int, tag: str, png: bytes, width: int, height: int) -> None:
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self.write_event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def close(self) -> None:
        self.file.close()
