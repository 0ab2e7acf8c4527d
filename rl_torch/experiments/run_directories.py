"""Names, reads and copies run directories, without importing torch."""

import contextlib
import hashlib
import itertools
import json
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rl_torch.experiments.config.parsing import Config, read_config
from rl_torch.storage.files import SUMMARY, write_atomically

MAX_NAME_LENGTH = 120
WINDOWS_DEVICES = re.compile(r"aux|con|nul|prn|(com|lpt)\d", re.IGNORECASE)

Files = dict[str, bytes]  # the content of a run directory, by file name


def create_output_directory(name: str) -> Path:
    """A new directory under runs/. `mkdir` is atomic, so concurrent commands get one each."""
    stem = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', name)}_{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (directory := Path("runs", stem if attempt == 1 else f"{stem}_{attempt}")).mkdir()
            break
    return directory


def sanitize_filename(text: str) -> str:
    """`text` if it is a valid file name on every system. Otherwise a hash keeps different texts distinct."""
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", text)[:MAX_NAME_LENGTH].strip(".").lstrip("-")
    if WINDOWS_DEVICES.fullmatch(name.partition(".")[0]):
        name = f"_{name}"
    return text if name == text else f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def read_summary(directory: Path) -> dict[str, Any]:
    """A run with no readable summary has the status "not_started"."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"status": "not_started"} | json.loads((directory / SUMMARY).read_bytes())
    return {"status": "not_started"}


def read_stored_config(directories: Iterable[Path]) -> Config:
    """The first readable config.toml of these runs, which has every default resolved. Empty if none is."""
    for directory in directories:
        with contextlib.suppress(OSError, ValueError):
            return read_config(directory / "config.toml")
    return {}


def get_outcome(summary: dict[str, Any]) -> str:
    """One of "finished", "diverged", "failed" and "unfinished"."""
    status = {"stopped": "finished", "env_error": "failed"}.get(summary["status"], summary["status"])
    return status if status in ("finished", "diverged", "failed") else "unfinished"


def is_complete(summary: dict[str, Any]) -> bool:
    """Whether the run finished or diverged. A report scores such a run, and a sweep does not repeat it."""
    return get_outcome(summary) in ("finished", "diverged")


def read_scalars(directory: Path) -> dict[str, dict[int, float]]:
    """A run's TensorBoard scalars: for each tag, the value at each step."""
    from rl_torch.core.compat.tensorboard import read_events
    from rl_torch.storage.tensorboard import PATTERN

    scalars: dict[str, dict[int, float]] = {}
    for event in itertools.chain.from_iterable(map(read_events, sorted(directory.glob(PATTERN)))):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    return scalars


def read_files(directory: Path) -> Files:
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def write_files(files: Files, directory: Path) -> None:
    for path in directory.glob("events.out.tfevents.*.rl_torch"):
        if path.name not in files:
            path.unlink()
    # The checkpoint follows the logs that it refers to, and the summary marks the run as complete.
    for name in sorted(files, key=lambda name: (name == SUMMARY, name.endswith(".pt"))):
        write_atomically(directory / name, files[name])
