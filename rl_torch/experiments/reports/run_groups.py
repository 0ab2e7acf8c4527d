"""Finds the runs in directories, and groups them by setting."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_torch.experiments.config.parsing import flatten_config, read_config
from rl_torch.experiments.run_directories import is_complete, read_stored_config, read_summary
from rl_torch.experiments.sweeps import manifest
from rl_torch.experiments.sweeps.grid import format_label
from rl_torch.storage.files import SUMMARY
from rl_torch.storage.run_directory import CONFIG


@dataclass
class RunGroup:
    """The runs of one setting, by seed. `values` distinguishes it, and `axes` are the swept keys."""

    name: str
    values: dict[str, Any]
    axes: list[str]
    config: dict[str, Any]  # with dotted keys
    runs: dict[int, Path] = field(default_factory=dict)
    has_config: bool = True  # runs from `rl.train` have none
    env_source: str | None = None  # a digest of the user's files that define the environment, if known

    @functools.cached_property
    def summaries(self) -> dict[int, dict[str, Any]]:
        return {seed: read_summary(run) for seed, run in self.runs.items()}

    @functools.cached_property
    def scored_summaries(self) -> list[dict[str, Any]]:
        return list(filter(is_complete, self.summaries.values()))

    @functools.cached_property
    def resolved_config(self) -> dict[str, Any]:
        """The config.toml of the shortest run, which has every default. If there is none, `config`."""
        seeds = sorted(self.runs, key=lambda seed: self.summaries[seed].get("steps", 0))
        return flatten_config(read_stored_config(self.runs[seed] for seed in seeds)) or self.config

    def get_label(self, exclude: str = "") -> str:
        return format_label({key: value for key, value in self.values.items() if key != exclude}, self.name)


def get_time_limit(config: dict[str, Any]) -> int | None:
    """From a config with dotted keys. −1 is no limit, and None is the default of an unregistered id."""
    spec = gym.registry.get(str(config.get("env.id")).rpartition(":")[2])
    return config.get("env.max_episode_steps", spec and (spec.max_episode_steps or -1))


def find_run_groups(roots: Sequence[Path]) -> dict[str, list[RunGroup]]:
    """By environment id, since returns on different environments are not comparable."""
    for root in roots:
        if not root.is_dir():
            raise FileNotFoundError(f"There is no directory {root}.")
    paths = list({path.resolve(): path for root in roots for path in _find_directories(root)}.values())
    if not paths:
        raise FileNotFoundError(f"There is no sweep and no run in {', '.join(map(str, roots))}.")
    sweeps = {path: path.resolve().name for path in paths if (path / manifest.FILENAME).exists()}
    has_unique_names, groups = len(set(sweeps.values())) == len(sweeps), list[RunGroup]()
    for path, name in sweeps.items():
        groups += _read_sweep(path, "" if len(paths) == 1 else name if has_unique_names else str(path))
    groups_by_env: dict[str, list[RunGroup]] = {}
    for group in groups + _group_single_runs([path for path in paths if path not in sweeps]):
        groups_by_env.setdefault(str(group.config.get("env.id") or "environment"), []).append(group)
    for members in groups_by_env.values():
        _remove_shared_keys(members)
    return groups_by_env


def _find_directories(root: Path) -> Iterator[Path]:
    if (root / manifest.FILENAME).exists() or (root / SUMMARY).exists():
        yield root
    else:
        for child in sorted(root.glob("[!.]*")):
            if child.is_dir() and not child.is_symlink():
                yield from _find_directories(child)


def _read_sweep(directory: Path, prefix: str) -> Iterator[RunGroup]:
    grid, content = manifest.read_manifest(directory)
    for setting in grid.settings:
        runs = {seed: directory / setting.get_trial_path(seed) for seed in grid.seeds}
        name = ", ".join(filter(None, (prefix, setting.name)))
        config = flatten_config(grid.get_config(setting))
        env_source = content["env_sources"].get(str(config.get("env.id")))
        yield RunGroup(name, setting.label_values, setting.axes, config, runs, env_source=env_source)


def _group_single_runs(runs: list[Path]) -> list[RunGroup]:
    """Runs form a group if only their seeds and logging differ. One with no config is its own group."""
    groups: dict[str, RunGroup] = {}
    for run in runs:
        summary, has_config = read_summary(run), (run / CONFIG).exists()
        config = flatten_config(read_config(run / CONFIG)) if has_config else {"env.id": summary.get("env")}
        values = {key: value for key, value in config.items() if key.partition(".")[0] not in ("seed", "log")}
        name = "" if has_config else str(run)
        key = name + json.dumps(values, sort_keys=True, default=str)
        group = groups.setdefault(key, RunGroup(name, values, list(values), config, has_config=has_config))
        if (seed := summary.get("seed", config.get("seed") or 0)) in group.runs:
            hint = "so one run would count as two. Leave one out."
            raise ValueError(f"{group.runs[seed]} and {run} have the same settings and seed, {hint}")
        group.runs[seed] = run
    return list(groups.values())


def _remove_shared_keys(groups: list[RunGroup]) -> None:
    shared = [key for key, v in groups[0].values.items() if all(g.config.get(key) == v for g in groups)]
    for group in groups:
        group.values = {key: value for key, value in group.values.items() if key not in shared}
        group.axes = [key for key in group.axes if key not in shared]
