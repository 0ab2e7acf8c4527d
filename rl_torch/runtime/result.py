"""The result of a run."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_torch.core.errors import RunWarning
from rl_torch.core.transition import EPISODE


class Result:
    """A run so far: a callback sees it as it grows. The arrays have one entry per finished episode."""

    def __init__(self) -> None:
        self.steps = self.episodes = 0
        self.status = "running"
        self.engine = ""
        self.steps_per_second = 0.0
        self.total_reward = 0.0
        self.value_error: float | None = None  # at the end of a logged prediction run
        self.is_stuck = False  # whether the run ended inside an endless episode
        self.has_impossible_estimates = False
        self.notes: list[str] = []  # what a user should know about the run
        self._rows = np.zeros(64, EPISODE)

    def add_note(self, message: str) -> None:
        self.notes.append(message)
        warnings.warn(message, RunWarning, stacklevel=2)

    def extend(self, rows: Any) -> None:
        end = self.episodes + len(rows)
        if end > len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty(max(end, len(self._rows) // 2), EPISODE)])
        self._rows[self.episodes : end], self.episodes = rows, end

    @property
    def returns(self) -> NDArray[np.float64]:
        """Undiscounted."""
        return self._rows["return"][: self.episodes]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self._rows["length"][: self.episodes]

    @property
    def end_steps(self) -> NDArray[np.int64]:
        return self._rows["step"][: self.episodes]

    @property
    def truncated(self) -> NDArray[np.bool_]:
        return self._rows["truncated"][: self.episodes]

    def get_episodes_since(self, step: float) -> slice:
        """The episodes that ended after `step`."""
        return slice(int(np.searchsorted(self.end_steps, int(step), "right")), None)

    @property
    def final_return(self) -> float | None:
        """The mean return of the episodes that ended in the last tenth of the steps. None if stuck."""
        returns = self.returns[self.get_episodes_since(0.9 * self.steps)]
        return float(returns.mean()) if len(returns) and not self.is_stuck else None

    def __repr__(self) -> str:
        shown = ("status", "steps", "episodes", "final_return")
        return f"Result({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
