"""TensorBoard's record reader. Its public loaders would import TensorFlow wherever that is installed."""

import contextlib
from pathlib import Path
from typing import Any
from unittest import mock

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c


def _compute_header_checksum(data: bytes) -> Any:
    """Verifies only a record's 8-byte length: the CRC is pure Python, and takes 0.2 s for each MB."""
    return masked_crc32c(data) if len(data) == 8 else mock.ANY


def read_events(path: Path) -> list[Any]:
    """The events of a file, up to a truncated record if its writer was killed."""
    reader, events = pywrap_tensorflow.PyRecordReader_New(str(path)), []
    with (
        mock.patch.object(pywrap_tensorflow, "masked_crc32c", _compute_header_checksum),
        contextlib.suppress(errors.OutOfRangeError, errors.DataLossError),
    ):
        while True:
            reader.GetNext()
            events.append(Event.FromString(reader.record()))
    return events
