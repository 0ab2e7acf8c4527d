"""Fails if TensorBoard changes the record reader that rl_torch uses."""

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow
from tensorboard.summary.writer.record_writer import RecordWriter

from rl_torch.core.compat import tensorboard as tensorboard_compat


@pytest.fixture
def event_path(tmp_path):
    """Three records of 18 bytes: a length, its checksum, an event of 2 bytes, and its checksum."""
    with (path := tmp_path / "events").open("wb") as file:
        for step in (1, 2, 3):
            RecordWriter(file).write(Event(step=step).SerializeToString())
    return path


def read_steps(path):
    return [event.step for event in tensorboard_compat.read_events(path)]


@pytest.mark.parametrize(("size", "expected"), [(54, [1, 2, 3]), (49, [1, 2]), (40, [1, 2]), (0, [])])
def test_reading_stops_at_a_truncated_record(event_path, size, expected):
    event_path.write_bytes(event_path.read_bytes()[:size])
    assert read_steps(event_path) == expected


def test_reading_stops_at_a_corrupt_length(event_path):
    event_path.write_bytes(event_path.read_bytes()[:18] + b"\xff" * 36)
    assert read_steps(event_path) == [1]


def test_only_lengths_are_checksummed(event_path, monkeypatch):
    sizes, compute_crc = [], pywrap_tensorflow.crc32c
    monkeypatch.setattr(
        pywrap_tensorflow, "crc32c", lambda data: sizes.append(len(data)) or compute_crc(data)
    )
    assert read_steps(event_path) == [1, 2, 3]
    assert sizes == [8, 8, 8]
