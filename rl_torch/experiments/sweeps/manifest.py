"""sweep.json, which records the grid and the source digests of a sweep directory."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

from rl_torch.experiments.config.parsing import flatten_config
from rl_torch.experiments.run_directories import get_outcome, read_summary
from rl_torch.experiments.sweeps import source_digests
from rl_torch.experiments.sweeps.grid import Grid, Setting, format_label
from rl_torch.storage.files import write_json

FILENAME, LOCK_FILENAME = "sweep.json", ".sweep.lock"
FORMAT = 2


def write_manifest(directory: Path, grid: Grid) -> None:
    path, configs = directory / FILENAME, [grid.get_config(setting) for setting in grid.settings]
    sources = source_digests.collect_sources(configs)
    content = {
        "format": FORMAT,
        "first_seed": grid.seeds.start,
        "seeds": len(grid.seeds),
        "config": grid.base,
        "settings": [dataclasses.asdict(setting) for setting in grid.settings],
        "sources": {name: source.digest for name, source in sources.items()},
        "env_sources": source_digests.digest_environments(configs),
    }
    local_files = ", ".join(source.location for source in sources.values() if source.is_local)
    if local_files and path.exists() and read_manifest(directory)[1]["format"] == 1:
        message = f"{path} of format 1 has no digests, so earlier edits to {local_files} cannot be detected."
        warnings.warn(f"{message} Later ones will be.", stacklevel=2)
    directory.mkdir(parents=True, exist_ok=True)
    write_json(path, content)


def read_manifest(directory: Path) -> tuple[Grid, dict[str, Any]]:
    """The grid, and the file's content. Format 1 lacks `format`, `sources` and `env_sources`."""
    path = directory / FILENAME
    try:
        content = {"format": 1, "sources": {}, "env_sources": {}} | json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            seeds = range(content["first_seed"], content["first_seed"] + content["seeds"])
            return Grid(content["config"], [Setting(**item) for item in content["settings"]], seeds), content
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    hint = f"This one reads up to format {FORMAT}: upgrade it."
    raise ValueError(f"{path} has format {content['format']}, from a newer rl_torch. {hint}")


def check_directory(directory: Path, grid: Grid) -> None:
    """Raises unless `directory` is empty, or all the trials of its sweep are also trials of `grid`."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file, so it cannot hold a sweep.")
    if (directory / FILENAME).exists():
        stored_grid, content = read_manifest(directory)
        if difference := _find_difference(stored_grid, grid):
            hint = "Choose another directory. A rerun may only add seeds and values."
            raise FileExistsError(f"{directory} holds another sweep: {difference}. {hint}")
        _check_sources(directory, stored_grid, content["sources"])
    elif any(directory.glob("[!.]*")):
        raise FileExistsError(f"{directory} is not empty, and holds no sweep. Choose another directory.")


def _check_sources(directory: Path, grid: Grid, digests: dict[str, str]) -> None:
    """Raises if code that produced a stored result has changed. Code whose runs all failed may be fixed."""

    def has_results(setting: Setting) -> bool:
        summaries = (read_summary(directory / setting.get_trial_path(seed)) for seed in grid.seeds)
        return any(s["status"] != "not_started" and get_outcome(s) != "failed" for s in summaries)

    configs = [grid.get_config(setting) for setting in grid.settings if digests and has_results(setting)]
    for name, source in source_digests.collect_sources(configs).items():
        if digests.get(name, source.digest) != source.digest:
            raise FileExistsError(
                f"{source.location} has changed since the sweep in {directory} ran, so new runs would not be "
                "comparable with its runs. Choose another directory, or undo the change. If it cannot affect "
                f'results, delete "{name}" from "sources" in {directory / FILENAME}.'
            )


def _find_difference(stored: Grid, requested: Grid) -> str | None:
    old, new = flatten_config(stored.base), flatten_config(requested.base)
    for key in old | new:
        if old.get(key) != new.get(key):
            return f"its {key} is {old.get(key, 'not set')}, and this one's is {new.get(key, 'not set')}"
    changes = {setting.directory_name: setting.changes for setting in requested.settings}
    for setting in stored.settings:
        if changes.get(setting.directory_name) != setting.changes:
            return f"it has the setting {format_label(setting.changes, setting.name)}, and this one does not"
    if stored.seeds[0] not in requested.seeds or stored.seeds[-1] not in requested.seeds:
        return f"it has the seeds {stored.seeds[0]} to {stored.seeds[-1]}"
    return None
