"""The terminal output of a run: a banner, a progress bar and a final summary."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rl_torch.experiments.config.parsing import Config
from rl_torch.experiments.experiment import Experiment
from rl_torch.runtime.result import Result

REFRESH_SECONDS, RECENT_EPISODES = 0.25, 100
LENGTH_UNITS = {"steps", "episodes"}


def format_banner(experiment: Experiment) -> str:
    config, method = experiment.config, experiment.config["method"]
    kinds = [config[section]["kind"] for section in ("features", "head", "optimizer") if section in config]
    target = f"Q ({method.get('bootstrap', 'sarsa')})" if config["head"]["action_values"] else "V"
    reason = experiment.method.backend_selector.reason
    engine = f"Engine: {config['engine']}" + (f", because {reason}" if reason else "")
    return f"{config['env']['id']}: {method['kind']} learns {target} with {', '.join(kinds)}\n{engine}"


@contextlib.contextmanager
def show_progress(config: Config) -> Iterator[Callable[[Result], None]]:
    """Yields the callback that updates the progress bar."""
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, transient=True, refresh_per_second=1 / REFRESH_SECONDS)
    task, updated_at = bar.add_task("compiling" if config["engine"] == "compiled" else "", total=None), 0.0

    def update_bar(result: Result) -> None:
        nonlocal updated_at
        if time.monotonic() > updated_at + REFRESH_SECONDS:
            updated_at, recent = time.monotonic(), result.returns[-RECENT_EPISODES:]
            fraction = max(getattr(result, unit) / config[unit] for unit in config.keys() & LENGTH_UNITS)
            score = f"  return {recent.mean():.4g}" if len(recent) else ""
            bar.update(task, total=1, completed=fraction, description=f"{result.steps:,} steps{score}")

    with bar if bar.console.is_terminal else contextlib.nullcontext():
        yield update_bar


def format_summary(result: Result, directory: Path) -> str:
    quoted_path, status = shlex.quote(str(directory)), result.status.replace("_", " ").capitalize()
    speed = f", at {result.steps_per_second:,.0f} steps/s" if result.steps_per_second else ""
    lines = [f"{status} after {result.steps:,} steps and {result.episodes:,} episodes{speed}"]
    if result.final_return is not None:
        lines.append(f"Mean return over the last tenth: {result.final_return:.5g}")
    if result.episodes:
        lines.append(f"Truncated episodes: {result.truncated.mean():.1%}")
    elif result.steps:
        lines.append(f"Reward per step: {result.total_reward / result.steps:.5g}")
    if result.value_error is not None:
        lines.append(f"Root value error: {result.value_error:.4g}")
    lines += [f"Note: {note}" for note in result.notes]
    lines += [f"Run directory: {directory}", f"Curves: tensorboard --logdir {quoted_path}"]
    if result.status in ("interrupted", "env_error", "failed"):
        lines.append(f"Continue: rl-torch resume {quoted_path}")
    return "\n".join(lines)
