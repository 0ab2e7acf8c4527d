"""Writes files atomically. It imports no torch, since the main process of a sweep uses it too."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

SUMMARY = "summary.json"
RETRY_SECONDS = (0.01, 0.1, 0.5, 1.0)


def write_atomically(path: Path, content: bytes) -> None:
    """A reader finds the old content or the new, even if the writer is killed or the disk is full."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for seconds in RETRY_SECONDS:  # Windows raises while another process, such as a report, reads `path`
            with contextlib.suppress(PermissionError):
                return os.replace(temporary_path, path)
            time.sleep(seconds)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())
