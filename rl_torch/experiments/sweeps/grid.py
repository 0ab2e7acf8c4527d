"""The trials of a sweep: its settings times its seeds."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl_torch.core import validation
from rl_torch.experiments.config import parsing
from rl_torch.experiments.config.parsing import Config, ConfigError, flatten_config
from rl_torch.experiments.run_directories import sanitize_filename

MAX_TRIALS, MAX_SEEDS = 100_000, 10_000
SWEEP_KEYS = ("seeds", "first_seed", "over", "settings")

Axes = dict[str, Sequence[Any]]  # the values of each swept key


@dataclass(frozen=True)
class Setting:
    """The overrides of one grid point. `name` labels those that are not `axes`. sweep.json has these keys."""

    changes: dict[str, Any]
    axes: list[str]
    name: str = ""

    @property
    def label_values(self) -> dict[str, Any]:
        return {key: self.changes[key] for key in self.axes} if self.name else self.changes

    @property
    def directory_name(self) -> str:
        return sanitize_filename(format_label(dict(sorted(self.label_values.items())), self.name, ","))

    def get_trial_path(self, seed: int) -> Path:
        return Path(self.directory_name, f"seed_{seed}")


@dataclass(frozen=True)
class Grid:
    base: Config
    settings: list[Setting]
    seeds: range

    def get_config(self, setting: Setting) -> Config:
        return parsing.apply_overrides(self.base, setting.changes)


def build_grid(
    config: Mapping[str, Any], seeds: int | None = None, first_seed: int | None = None, over: Any = None
) -> Grid:
    """From the [sweep] table of `config`. `seeds`, `first_seed` and `over` take precedence over it."""
    base = parsing.normalize_config(config)
    table, seed = base.pop("sweep", {}), base.pop("seed", 0)
    if not isinstance(table, Mapping):
        raise ConfigError(f"sweep must be a table, [sweep], got {table!r}.")
    for key in table:
        if key not in SWEEP_KEYS and key.partition(".")[0] not in parsing.ROOT_KEYS:
            raise parsing.create_key_error("sweep", key, SWEEP_KEYS)
    if (seeds := table.get("seeds") if seeds is None else seeds) is None:
        raise ConfigError("Specify how many seeds to run: --seeds 30, or seeds = 30 under [sweep].")
    seed_count = validation.check_integer("seeds", seeds, high=MAX_SEEDS)
    first_seed = table.get("first_seed", seed) if first_seed is None else first_seed
    first_seed = validation.check_integer("first_seed", first_seed, 0)

    axes = _flatten_axes({key: values for key, values in table.items() if key not in SWEEP_KEYS})
    axes |= _flatten_axes(table.get("over", {})) | _flatten_axes({} if over is None else over)
    entries = table.get("settings", [{}])
    if not (isinstance(entries, list) and entries and all(isinstance(entry, Mapping) for entry in entries)):
        raise ConfigError("sweep.settings must be a list of tables: begin each with [[sweep.settings]].")
    subgrids = [_parse_entry(entry, axes) for entry in entries]
    size = seed_count * sum(math.prod(map(len, entry_axes.values())) for *_, entry_axes in subgrids)
    validation.check_size_limit("trials", size, MAX_TRIALS, "Use fewer values or seeds, or split the sweep.")
    settings: dict[str, Setting] = {}
    for name, changes, entry_axes in subgrids:
        for values in itertools.product(*entry_axes.values()):
            point = changes | dict(zip(entry_axes, values, strict=True))
            setting = Setting(_normalize_types(point), list(entry_axes), name)
            if (key := setting.directory_name.casefold()) in settings:  # some file systems ignore case
                raise ConfigError(f"The setting {format_label(setting.label_values, name)} is listed twice.")
            settings[key] = setting
    return Grid(_normalize_types(base), list(settings.values()), range(first_seed, first_seed + seed_count))


def are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def format_label(values: Mapping[str, Any], name: str = "", separator: str = ", ") -> str:
    parts = [name, *(f"{key}={format_value(value)}" for key, value in values.items())]
    return separator.join(filter(None, parts)) or "base"


def parse_axes(arguments: Sequence[str]) -> Axes:
    """From a command line's `KEY=V1,V2 ...`."""
    axes: Axes = {}
    for text in arguments:
        key, _, values = map(str.strip, text.partition("="))
        items = [item.strip() for item in _split_at_commas(values)]
        if not (key and all(items)):
            raise ConfigError(f"--over takes KEY=V1,V2 with no spaces, such as method.n=1,4, got {text!r}.")
        if key in axes:
            raise ConfigError(f"--over has {key} twice. List all its values at once.")
        axes[key] = [parsing.parse_value(item) for item in items]
    return axes


def _split_at_commas(text: str) -> Iterator[str]:
    """A comma in brackets or quotes belongs to its value."""
    start, depth, quote = 0, 0, ""
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "\"'":
            quote = character
        elif character == "," and depth == 0:
            yield text[start:index]
            start = index + 1
        else:
            depth += (character in "[{(") - (character in "]})")
    yield text[start:]


def _flatten_axes(over: Any) -> Axes:
    if not isinstance(over, Mapping):
        raise ConfigError(f"over must be a table of keys and their lists of values, got {over!r}.")
    axes = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in flatten_config(over).items()}
    for key, values in axes.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise ConfigError(f"To sweep {key}, give a list of values, such as [0.1, 0.2], not {values!r}.")
    return axes


def _parse_entry(entry: Mapping[str, Any], shared_axes: Axes) -> tuple[str, dict[str, Any], Axes]:
    """The name, the fixed overrides and the axes of one entry of sweep.settings."""
    changes = flatten_config({key: value for key, value in entry.items() if key not in ("name", "over")})
    axes = _flatten_axes(entry.get("over", {}))
    keys = [*changes, *axes, *shared_axes]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigError(f"{key} is both swept and given in an entry of sweep.settings. Choose one.")
        if key.partition(".")[0] in ("seed", "sweep"):
            raise ConfigError(f"{key} cannot be swept. Seeds are set by seeds and first_seed.")
    return str(entry.get("name", "")), changes, axes | shared_axes


def _normalize_types(table: Config) -> Config:
    """As after a round trip through sweep.json, so that a rerun can compare the two."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        hint = 'Name a class as "your_module:YourClass".'
        raise ConfigError(f"A config holds numbers, strings and lists, not {value!r}. {hint}")

    return json.loads(json.dumps(table, default=convert_value))
