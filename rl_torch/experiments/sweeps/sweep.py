"""`rl.sweep`."""

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from rl_torch.experiments import run_directories
from rl_torch.experiments.config.parsing import Config, ConfigError, read_config
from rl_torch.experiments.run_directories import get_outcome, is_complete, read_summary
from rl_torch.experiments.sweeps import manifest, parallel, source_digests, stored_defaults
from rl_torch.experiments.sweeps.grid import Grid, build_grid, format_label
from rl_torch.experiments.sweeps.mean_curves import MeanCurveWriter
from rl_torch.experiments.sweeps.trial import Trial, TrialResult, check_trial, run_trial
from rl_torch.experiments.sweeps.user_modules import ScriptObjects
from rl_torch.storage.files import SUMMARY, write_json

Runner = Callable[..., Generator[Any]]  # `run_tasks` of `parallel` or of `cluster`
MAX_ERRORS = 5
CRASH_MESSAGE = "Its worker died on every attempt. It may be out of memory."


@dataclass
class SweepResult:
    """Counts trials by outcome. `skipped` were already complete, and `errors` has the first failures.

    `stuck` and `impossible_estimates` count the finished trials whose summaries have those flags.
    """

    folder: Path
    finished: int = 0
    diverged: int = 0
    failed: int = 0
    skipped: int = 0
    errors: dict[Path, str] = field(default_factory=dict)
    stuck: int = 0
    impossible_estimates: int = 0

    def count_trial(self, summary: dict[str, Any]) -> None:
        vars(self)[get_outcome(summary)] += 1
        self.stuck += bool(summary.get("stuck"))
        self.impossible_estimates += bool(summary.get("impossible_estimates"))

    def __fspath__(self) -> str:
        return str(self.folder)


def sweep(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    seeds: int | None = None,
    first_seed: int | None = None,
    over: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> SweepResult:
    """Validates every setting, then trains it with every seed. A rerun skips the complete trials.

    Args:
        config: A TOML file, or its content as a dict. The next three arguments override its [sweep] table.
        seeds: The number of seeds for each setting.
        first_seed: By default, the config's seed.
        over: Maps keys, such as "optimizer.lr", to lists of values.
        jobs: The number of concurrent trials. By default, one per core of this machine or of the cluster.
        ray: The address of a Ray cluster, or "local" to start one.
        out: The sweep directory, which gets a run directory for each trial. By default, a new one in runs/.
    """
    grid = build_grid(config if isinstance(config, Mapping) else read_config(config), seeds, first_seed, over)
    return run_grid(grid, jobs, ray, None if out is None else Path(out))


def run_grid(
    grid: Grid, jobs: int | None, ray: str | None, out: Path | None, on_start: Callable[[Path], Any] = str
) -> SweepResult:
    """`on_start` is called with the sweep directory, once all checks have passed."""
    worker_count = min(parallel.count_jobs(jobs), max(2, len(grid.settings) * len(grid.seeds)))
    if out is not None:
        manifest.check_directory(out, grid)
    trials = [
        Trial(index, config | {"seed": grid.seeds[-1]}, ScriptObjects(config), similar_setting=similar)
        for index, (config, similar) in enumerate(stored_defaults.build_configs(grid, out))
    ]
    configs = [trial.config for trial in trials]
    with contextlib.ExitStack() as stack:
        if ray is None:
            sources = source_digests.collect_sources(configs)
            parallel.restart_stale_workers({name: source.digest for name, source in sources.items()})
            runner: Runner = functools.partial(parallel.run_tasks, jobs=worker_count)
            # Every worker gets a task, so that all of them import torch at the same time.
            trials = list(itertools.islice(itertools.cycle(trials), max(len(trials), worker_count)))
        else:
            from rl_torch.experiments.sweeps import cluster

            stack.enter_context(cluster.connect_to_cluster(ray, configs, jobs))
            runner = functools.partial(cluster.run_tasks, jobs=jobs)
        configs = _check_settings(grid, trials, runner)
        directory = out or run_directories.create_output_directory(f"sweep_{configs[0]['env']['id']}")
        directory.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(directory / manifest.LOCK_FILENAME, timeout=0))
        except filelock.Timeout:
            raise FileExistsError(f"Another process is running the sweep in {directory}.") from None
        manifest.check_directory(directory, grid)  # another sweep may have run there during the checks
        manifest.write_manifest(directory, grid)
        on_start(directory)
        return _run_trials(grid, configs, directory, runner, is_ray=ray is not None)


def _check_settings(grid: Grid, trials: list[Trial], runner: Runner) -> list[Config]:
    configs = []
    results = runner(check_trial, trials, on_crash=lambda _: "Building it killed a worker.")
    with contextlib.closing(parallel.track_progress(results, len(trials), "checking")) as results:
        for trial, result in zip(trials, results, strict=True):
            if isinstance(result, str):
                changes = grid.settings[trial.setting_index].changes
                raise ConfigError(f"With {format_label(changes)}: {result}" if changes else result)
            configs.append(result)
    return configs[: len(grid.settings)]


def _run_trials(grid: Grid, configs: list[Config], root: Path, runner: Runner, is_ray: bool) -> SweepResult:
    totals, writer, pending_counts = SweepResult(root), MeanCurveWriter(root, grid), Counter[int]()
    is_pending = bytearray()  # a list of trials would take far more memory
    for index, setting in enumerate(grid.settings):
        for seed in grid.seeds:
            summary = read_summary(root / setting.get_trial_path(seed))
            is_pending.append(not is_complete(summary))
            if is_pending[-1]:
                pending_counts[index] += 1
            else:
                totals.count_trial(summary)
                totals.skipped += 1
        if not pending_counts[index]:
            writer.write_setting(setting)

    def create_trial(index: int, seed: int) -> Trial:
        config, path = configs[index] | {"seed": seed}, root / grid.settings[index].get_trial_path(seed)
        files = run_directories.read_files(path) if is_ray else None
        return Trial(index, config, ScriptObjects(config), path, files)

    def handle_crash(trial: Trial) -> TrialResult:
        return TrialResult(trial.setting_index, trial.directory, CRASH_MESSAGE)

    keys = itertools.compress(itertools.product(range(len(configs)), grid.seeds), is_pending)
    results = runner(run_trial, itertools.starmap(create_trial, keys), ordered=False, on_crash=handle_crash)
    with contextlib.closing(parallel.track_progress(results, pending_counts.total(), "trials")) as results:
        for result in results:
            _record_result(result, totals)
            pending_counts[result.setting_index] -= 1
            if not pending_counts[result.setting_index]:
                writer.write_setting(grid.settings[result.setting_index])
    return totals


def _record_result(result: TrialResult, totals: SweepResult) -> None:
    result.directory.mkdir(parents=True, exist_ok=True)
    if result.files is not None:
        run_directories.write_files(result.files, result.directory)
    summary = read_summary(result.directory)
    if get_outcome(summary) == "unfinished":  # it failed where the run could not record that itself
        summary |= {"status": "failed", "error": result.error}
        write_json(result.directory / SUMMARY, summary)
    totals.count_trial(summary)
    if get_outcome(summary) == "failed" and len(totals.errors) < MAX_ERRORS:
        totals.errors[result.directory] = result.error or ""
