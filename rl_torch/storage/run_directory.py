"""The files of a run."""

import contextlib
import io
import itertools
import os
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from rl_torch.core.errors import CheckpointError
from rl_torch.core.transition import EPISODE
from rl_torch.storage import checkpoint, tensorboard
from rl_torch.storage.files import SUMMARY, write_atomically

CONFIG, EPISODES, LOCK = "config.toml", "episodes.csv", ".lock"
FILES = (CONFIG, EPISODES, SUMMARY, checkpoint.FILE_NAME)
HEADER = b"episode,step,return,length,truncated\n"


def contains_run(directory: Path) -> bool:
    return any((directory / name).exists() for name in FILES) or any(directory.glob(tensorboard.PATTERN))


def delete_run(directory: Path) -> None:
    """Removes a run's own files, and the directory too if they were all that it held."""
    for path in (*(directory / name for name in (*FILES, LOCK)), *directory.glob(tensorboard.OWN_PATTERN)):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        directory.rmdir()


def read_episodes(directory: Path, size: int = -1) -> Any:
    """The rows of episodes.csv, or of its first `size` bytes, without a partially written last line."""
    with (directory / EPISODES).open("rb") as file:
        lines = file.read(size).partition(b"\n")[2].rpartition(b"\n")[0]
    columns = [(name, "i8" if name == "truncated" else EPISODE[name]) for name in EPISODE.names or ()]
    if not lines:
        return np.zeros(0, EPISODE)
    return np.loadtxt(io.BytesIO(lines), columns, delimiter=",", usecols=range(1, 5), ndmin=1).astype(EPISODE)


class RunDirectory:
    """Holds the directory's lock from construction to `close`."""

    def __init__(self, path: str | os.PathLike[str], resume: bool) -> None:
        self.path = Path(path)
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, so it cannot be a run directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        self.config_text: str | None = None  # written by `open_logs`, so that a failed resume changes no file
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
            except filelock.Timeout:
                raise FileExistsError(f"Another process is writing the run in {self.path}.") from None
            self.saved = self._read_checkpoint(resume)
            self._exit_stack = stack.pop_all()

    def _read_checkpoint(self, resume: bool) -> dict[str, Any] | None:
        if not resume and contains_run(self.path):
            hint = f'continue it with `rl-torch resume "{self.path}"` (from Python, resume=True).'
            raise FileExistsError(f"{self.path} already holds a run. Choose another directory, or {hint}")
        path = self.path / EPISODES
        has_episodes = path.exists() and path.stat().st_size > len(HEADER)
        if not (has_episodes or any((self.path / name).exists() for name in (SUMMARY, checkpoint.FILE_NAME))):
            return None  # it stopped before its first checkpoint
        saved = checkpoint.read_checkpoint(self.path)
        size, count = saved["files"][EPISODES], saved["episodes"]
        try:
            self.saved_episodes = read_episodes(self.path, size)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be read: {error}") from None
        if len(self.saved_episodes) != count or path.stat().st_size < size:
            raise CheckpointError(f"{path} was changed: it lacks the checkpoint's {count} episodes.")
        return saved

    def open_logs(self) -> None:
        """Opens the logs, truncated to the checkpoint, since the later steps are about to be repeated."""
        if self.config_text is not None:
            write_atomically(self.path / CONFIG, self.config_text.encode())
        sizes = self.saved["files"] if self.saved else {}
        for path in self.path.glob(tensorboard.OWN_PATTERN):
            if path.name in sizes:
                os.truncate(path, min(sizes[path.name], path.stat().st_size))
            else:
                path.unlink()
        self._episodes = self._exit_stack.enter_context((self.path / EPISODES).open("ab"))
        self._episodes.truncate(sizes.get(EPISODES, 0))
        if not self.saved:
            self._episodes.write(HEADER)
        self.events = tensorboard.EventFile(self.path, self.saved["steps"] + 1 if self.saved else 0)
        self._exit_stack.callback(self.events.close)

    def add_episodes(self, first_row: int, rows: Any) -> None:
        returns = rows["return"]
        is_integral = (np.abs(returns) < 2**53).all() and (returns == np.floor(returns)).all()
        line = b"%d,%d,%d.0,%d,%d\n" if is_integral else b"%d,%d,%r,%d,%d\n"  # integers format twice as fast
        returns = returns.astype(np.int64) if is_integral else returns
        columns = np.arange(len(rows)) + first_row, rows["step"], returns, rows["length"], rows["truncated"]
        fields = zip(*(column.tolist() for column in columns), strict=True)
        self._episodes.write(line * len(rows) % tuple(itertools.chain.from_iterable(fields)))

    def flush_logs(self) -> None:
        self._episodes.flush()
        self.events.file.flush()

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        self.flush_logs()
        os.fsync(self._episodes.fileno())
        logs = self.path / EPISODES, *self.path.glob(tensorboard.OWN_PATTERN)
        sizes = {path.name: path.stat().st_size for path in logs}
        checkpoint.write_checkpoint(self.path, state | {"files": sizes})

    def close(self) -> None:
        self._exit_stack.close()
