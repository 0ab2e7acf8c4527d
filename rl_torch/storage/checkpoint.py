"""The checkpoint file."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from rl_torch.core.errors import CheckpointError
from rl_torch.storage import migrations
from rl_torch.storage.files import write_atomically

FORMAT = 2
FILE_NAME = "checkpoint.pt"
FORMAT_1_KEYS = {"steps", "episodes", "setup", "blueprint", "method", "interaction", "random"}
FORMAT_1_KEYS |= {"extras", "log", "files"}
KEYS = FORMAT_1_KEYS | {"settings", "platform", "statistics", "callback"}


def _encode_state(state: Any) -> bytes:
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def _decode_state(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def is_plain_data(state: Any) -> bool:
    try:
        _decode_state(_encode_state(state))
    except pickle.PickleError, AttributeError, TypeError:
        return False
    return True


def write_checkpoint(directory: Path, state: dict[str, Any]) -> None:
    write_atomically(directory / FILE_NAME, _encode_state({"format": FORMAT} | state))


def read_checkpoint(directory: Path) -> dict[str, Any]:
    """The checkpoint of a run directory, migrated to the current format."""
    path = directory / FILE_NAME
    if not path.is_file():
        cause = f"it has no {FILE_NAME}" if directory.is_dir() else "there is no such directory"
        raise CheckpointError(f"{directory} is not a run directory: {cause}.")
    content = path.read_bytes()  # once, since a live run may replace it
    try:
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:  # torch itself ignores the checksums
            raise zipfile.BadZipFile("a checksum is wrong")
        state = _decode_state(content)
    except pickle.UnpicklingError:
        cause = "holds objects other than tensors and plain data"
        raise CheckpointError(f"{path} {cause}, so it is not loaded.") from None
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".") or "it is unreadable"
        raise CheckpointError(f"{path} is damaged: {cause}.") from None
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise CheckpointError(f"{path} is not a checkpoint of rl_torch.")
    if state["format"] > FORMAT:
        hint = f"This one reads up to format {FORMAT}: upgrade it."
        raise CheckpointError(f"{path} has format {state['format']}, from a newer rl_torch. {hint}")
    if missing := (FORMAT_1_KEYS if state["format"] == 1 else KEYS) - state.keys():
        raise CheckpointError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    try:
        return migrations.migrate(state) if state["format"] == 1 else state
    except (LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged: {type(error).__name__}: {error}.") from None
