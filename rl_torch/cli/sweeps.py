"""The commands for many runs: sweep and report."""

import contextlib
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from rl_torch.experiments.config import parsing

TRIALS_FAILED, TERMINATED = 1, 128 + signal.SIGTERM


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    is_terminated = False

    def handle_sigterm(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        sys.exit(TERMINATED)

    previous = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if is_terminated:  # Ray's native code replaces the status of a SystemExit that passes through it
            sys.exit(TERMINATED)


def sweep(
    *settings: str,
    seeds: int | None = None,
    first_seed: int | None = None,
    over: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None,
    jobs: int | None = None,
    ray: str | None = None,
    out: Path | None = None,
) -> None:
    """Train many seeds over a grid of settings. Run it again to finish what is left.

    Args:
        settings: A TOML config, overrides such as env.id=MountainCar-v0 steps=60000, or both.
        seeds: The number of seeds for each setting.
        first_seed: The first seed. By default, the config's seed.
        over: KEY=V1,V2,... such as optimizer.lr=0.01,0.1. Several keys make a grid.
        jobs: The number of concurrent trials. By default, one per core.
        ray: A Ray cluster's address, or local to start one.
        out: The sweep directory. By default, a new one under runs/.
    """
    from rl_torch.experiments.sweeps import mean_curves
    from rl_torch.experiments.sweeps.grid import build_grid, parse_axes
    from rl_torch.experiments.sweeps.sweep import run_grid

    paths = [text for text in over or [] if "=" not in text and text.endswith(".toml")]  # typed after --over
    axes = parse_axes([text for text in over or [] if text not in paths])
    grid = build_grid(parsing.parse_arguments([*settings, *paths]), seeds, first_seed, axes)
    overrides = parsing.flatten_config(parsing.parse_overrides(text for text in settings if "=" in text))
    for key in overrides:
        if any(key in setting.changes for setting in grid.settings):
            raise ValueError(f"{key} is swept, so the override would have no effect. Use --over {key}=VALUE.")
    start_time, directories = time.monotonic(), []

    def print_header(directory: Path) -> None:
        directories.append(directory)
        sizes = f"Settings: {len(grid.settings):,}, seeds: {len(grid.seeds):,}"
        print(f"{sizes}, trials: {len(grid.settings) * len(grid.seeds):,}, in {directory}", flush=True)

    try:
        with _exit_on_sigterm():
            result = run_grid(grid, jobs, ray, out, print_header)
    except KeyboardInterrupt, SystemExit:
        for directory in directories:
            print(f"Interrupted. To finish, run the same command with --out {shlex.quote(str(directory))}")
        raise
    counts = f"{result.finished:,} finished, {result.diverged:,} diverged and {result.failed:,} failed"
    skipped = f" ({result.skipped:,} were done before)" if result.skipped else ""
    print(f"{counts}, in {time.monotonic() - start_time:.1f} s{skipped}")
    if result.stuck or result.impossible_estimates:
        stuck = f"Of those that finished, {result.stuck:,} are stuck in an endless episode"
        print(f"{stuck} and {result.impossible_estimates:,} have impossible estimates")
    for directory, error in result.errors.items():
        print(f"Failed: {directory}: {error}", file=sys.stderr)
    print(f"Report: rl-torch report {shlex.quote(str(result.folder))}")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(result.folder / mean_curves.DIRECTORY_NAME))}")
    if result.failed:
        sys.exit(TRIALS_FAILED)


def report(
    *folders: Path,
    out: Path | None = None,
    metric: Literal["return", "value_error", "reward_per_step"] | None = None,
    score: Literal["mean", "final"] = "mean",
) -> None:
    """Rank the settings of sweeps or runs, and plot their curves with 95% intervals.

    Args:
        folders: Sweeps, runs, or directories that contain them.
        out: The output directory. By default, _report/ in the first directory.
        metric: What to compare. By default, the value error where runs logged it, and otherwise the return.
        score: Rank by the mean over the whole run, or over its last tenth.
    """
    from rl_torch.experiments.reports.report import report

    result = report(*folders, out=out, metric=metric, score=score)
    print(f"{result}\n\nReport, plots and CSV: {result.folder}")
