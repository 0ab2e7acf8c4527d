"""Keeps the defaults that a sweep began with, when a version with other defaults extends it."""

from pathlib import Path
from typing import NamedTuple

from rl_torch.experiments.config.parsing import Config, apply_overrides, flatten_config
from rl_torch.experiments.run_directories import read_stored_config
from rl_torch.experiments.sweeps.grid import Grid, Setting

PER_RUN_KEYS = ("seed", "steps", "episodes", "engine")  # these may differ in a run that was resumed by itself
FORMAT_1_IMPLIED_VALUES = {"env.max_episode_steps": -1, "head.channels_first": False}


class StoredSetting(NamedTuple):
    """A setting that already has runs: its overrides, its explicit config, and the runs' resolved config."""

    changes: Config
    explicit: Config
    resolved: Config


def build_configs(grid: Grid, directory: Path | None) -> list[tuple[Config, StoredSetting | None]]:
    """A setting with runs gets their config. A new one is paired with the most similar stored setting."""
    stored = {}
    for setting in grid.settings:
        if directory and (config := read_stored_config((directory / setting.directory_name).glob("seed_*"))):
            config = {key: value for key, value in config.items() if key not in PER_RUN_KEYS}
            stored[setting.directory_name] = StoredSetting(setting.changes, grid.get_config(setting), config)

    def build_config(setting: Setting) -> tuple[Config, StoredSetting | None]:
        def count_matches(other: StoredSetting) -> int:
            return sum(setting.changes.get(key) == value for key, value in other.changes.items())

        if match := stored.get(setting.directory_name):
            return match.resolved | {k: v for k, v in match.explicit.items() if k in PER_RUN_KEYS}, None
        return grid.get_config(setting), max(stored.values(), key=count_matches, default=None)

    return list(map(build_config, grid.settings))


def inherit_defaults(explicit: Config, resolved: Config, similar: StoredSetting) -> Config:
    """`explicit`, with the stored value of each default that has changed for both it and `similar`."""
    from rl_torch.experiments.experiment import Experiment

    experiment = Experiment(similar.explicit)
    experiment.env.close()
    stored = FORMAT_1_IMPLIED_VALUES | flatten_config(similar.resolved)
    values, explicit_keys = flatten_config(resolved), flatten_config(explicit).keys()
    overrides = {
        key: stored[key]
        for key, default in flatten_config(experiment.config).items()
        if stored.get(key, default) != default and values.get(key) == default
        if key not in explicit_keys and not key.startswith("log.")
    }
    return apply_overrides(explicit, overrides)
