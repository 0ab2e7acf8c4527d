"""Writes a run's curves, checkpoints and summary."""

import contextlib
import dataclasses
import math
import pickle
import time
import zlib
from typing import Any

import torch

from rl_torch.core.errors import CheckpointError, DivergenceError
from rl_torch.core.validation import check_integer, check_number
from rl_torch.methods import LSTD
from rl_torch.runtime.recording import diagnostics, value_plot
from rl_torch.runtime.recording.monitor import RunMonitor
from rl_torch.runtime.recording.run_state import RunState, get_versions
from rl_torch.runtime.recording.value_error import ValueErrorTracker
from rl_torch.runtime.result import Result
from rl_torch.storage.files import SUMMARY, write_json
from rl_torch.storage.run_directory import RunDirectory

MAX_CHECKPOINT_SECONDS = 0.05  # a slower write lengthens the interval, to keep its fraction of the run time
PLOT_INTERVAL_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Logging:
    """What a run with a `log_dir` writes.

    Args:
        points: The approximate number of points of a curve, each the mean since the previous one.
        pictures: Whether to plot the value function.
        value_error: Whether to log it. None logs it for environments known to be safe and fast to copy.
        checkpoint_seconds: The time between checkpoints.
    """

    points: int = 200
    pictures: bool = True
    value_error: bool | None = None
    checkpoint_seconds: float = 5.0

    def __post_init__(self) -> None:
        check_integer("points", self.points)
        check_number("checkpoint_seconds", self.checkpoint_seconds, 0)


class Recorder:
    def __init__(
        self, directory: RunDirectory, state: RunState, result: Result, monitor: RunMonitor, options: Logging
    ) -> None:
        self.run_directory, self.state, self.result, self.options = directory, state, result, options
        self.interaction, self.method, self.monitor = state.interaction, state.method, monitor
        self.logged: dict[str, Any] = {"steps": 0, "updates": 0, "total_error": 0.0, "total_reward": 0.0}
        self.drawn_at = 0
        self.value_error = ValueErrorTracker(self.interaction, result, options.value_error)

    def start_recording(self, steps: int | None) -> None:
        """Loads the checkpoint if there is one, and writes one either way."""
        directory, self.spacing = self.run_directory, steps and math.ceil(steps / self.options.points)
        self.result.engine = self.method.backend_selector.get_expected_name()
        if saved := directory.saved:
            try:
                self._load_checkpoint(saved)
            except (pickle.UnpicklingError, zlib.error, KeyError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise CheckpointError(f"The checkpoint in {directory.path} is damaged: {cause}.") from None
        directory.open_logs()
        self.first_step = self.result.steps
        self.write_checkpoint()
        self.write_summary()

    def _load_checkpoint(self, saved: dict[str, Any]) -> None:
        result, log = self.result, saved["log"]
        inexactness_note = self.state.load_state_dict(saved)
        self.logged, self.drawn_at = log["logged"], log["drawn_at"]
        self.value_error.load_state_dict(log)
        self.monitor.load_state_dict(log["monitor"])
        result.notes, result.steps_per_second = log["notes"], log["steps_per_second"]
        if inexactness_note:
            result.add_note(inexactness_note)
        result.extend(self.run_directory.saved_episodes)
        result.steps, result.total_reward = saved["steps"], self.interaction.progress.total_reward

    def schedule_next_plot(self) -> None:
        self.next_plot_time = time.perf_counter() + PLOT_INTERVAL_SECONDS

    def get_next_point_step(self) -> int:
        """With no known length, the spacing doubles as the run does."""
        steps = self.result.steps
        spacing = self.spacing or 2 ** max(4, (8 * steps // self.options.points).bit_length())
        return (steps // spacing + 1) * spacing

    def write_due_outputs(self, is_point: bool) -> None:
        if is_point:
            self._write_point()
        if time.perf_counter() >= self.next_plot_time:
            self._write_plot()
        self.run_directory.flush_logs()
        if time.perf_counter() >= self.next_checkpoint_time:
            self.write_checkpoint()
            self.write_summary()

    def finish_recording(self) -> None:
        """An interrupted run gets no last point, which would remain in the curves after a resume."""
        if self.result.status != "interrupted":
            self._write_point()
            self._write_plot()
        elif self.result.steps == self.first_step:
            return
        self.write_checkpoint()

    def record_failure(self, error: BaseException) -> None:
        """Records `error`. Each part may fail, since a broken head or a full disk may be its cause."""
        with contextlib.suppress(Exception):
            self._write_point()
        with contextlib.suppress(Exception):
            self.state.record_failed_settings()
        with contextlib.suppress(OSError):
            self.write_summary(error if isinstance(error, Exception) else None)

    def _write_point(self) -> None:
        totals = {name: getattr(self.interaction.progress, name) for name in self.logged}
        steps, updates, error, reward = (totals[name] - previous for name, previous in self.logged.items())
        if not steps:
            return
        scalars = self._compute_episode_means() | self._get_hyperparameters()
        scalars["charts/reward_per_step"] = reward / steps
        if self.result.steps_per_second:
            scalars["charts/SPS"] = self.result.steps_per_second
        if updates:
            scalars["losses/td_error"] = error / updates
        if self.result.status != "diverged":
            scalars |= diagnostics.compute_norms(self.method) | self.value_error.measure_point()
        self.run_directory.events.write_scalars(totals["steps"], scalars)
        self.logged = totals

    def _compute_episode_means(self) -> dict[str, float]:
        result, recent = self.result, self.result.get_episodes_since(self.logged["steps"])
        columns: dict[str, Any] = {"episodic_return": result.returns, "episodic_length": result.lengths}
        columns["truncated_share"] = result.truncated
        return {f"charts/{tag}": a[recent].mean() for tag, a in columns.items() if len(a[recent])}

    def _get_hyperparameters(self) -> dict[str, float]:
        method, policy = self.method, self.interaction.policy
        scalars = {}
        if not isinstance(method, LSTD):
            scalars["charts/learning_rate"] = float(method.optimizer.param_groups[0]["lr"])
        if name := getattr(policy, "scheduled", ""):
            scalars[f"charts/{name}"] = getattr(policy, name)
        if hasattr(method, "average_reward"):
            scalars["charts/average_reward"] = method.average_reward
        return scalars

    def _write_plot(self) -> None:
        self.schedule_next_plot()
        steps = self.result.steps
        if not self.options.pictures or steps == self.drawn_at:
            return
        self.drawn_at = steps
        try:
            image = value_plot.plot_value_function(self.interaction)
        except Exception as error:  # a user's head may raise in unvisited states, which must not end the run
            self.result.notes.append(f"The value function is not drawn: {error}")
            self.options = dataclasses.replace(self.options, pictures=False)
            return
        if image:
            self.run_directory.events.write_image(steps, "value_function", *image)

    def write_checkpoint(self) -> None:
        start_time, result = time.perf_counter(), self.result
        if not all(torch.isfinite(parameter).all() for parameter in self.method.head.parameters()):
            cause = "a weight is not finite. The likely cause is too large a step size"
            raise DivergenceError(f"At step {result.steps:,}: Learning diverged: {cause}.")
        log: dict[str, Any] = {"notes": list(result.notes), "steps_per_second": result.steps_per_second}
        log |= {"logged": self.logged, "drawn_at": self.drawn_at, "monitor": self.monitor.state_dict()}
        state = {"steps": result.steps, "episodes": result.episodes, **self.state.state_dict()}
        self.run_directory.write_checkpoint(state | {"log": log | self.value_error.state_dict()})
        interval, duration = self.options.checkpoint_seconds, time.perf_counter() - start_time
        self.next_checkpoint_time = time.perf_counter() + interval * max(1, duration / MAX_CHECKPOINT_SECONDS)

    def write_summary(self, error: BaseException | None = None) -> None:
        result = self.result
        summary = {
            **{name: getattr(result, name) for name in ("status", "steps", "episodes", "engine")},
            "steps_per_second": round(result.steps_per_second, 1),
            "final_return": result.final_return,
            "truncated_share": float(result.truncated.mean()) if result.episodes else None,
            "value_error": result.value_error,
            **self.value_error.get_summary_fields(),
            **self.monitor.get_summary_fields(),
            "env": self.state.setup["env"],
            "seed": self.interaction.seed,
            "error": None if error is None else f"{type(error).__name__}: {error}",
            "notes": result.notes,
            "versions": get_versions(),
        }
        write_json(self.run_directory.path / SUMMARY, summary)
