"""Parses config files and command-line overrides. Does not import torch."""

import ast
import copy
import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Config = dict[str, Any]

TOP_KEYS = ("steps", "episodes", "seed", "engine", "dtype", "device")
SECTIONS = ("env", "features", "head", "method", "optimizer", "scheduler", "policy", "target_policy", "log")
ROOT_KEYS = (*TOP_KEYS, *SECTIONS, "sweep")
KEY_ALIASES = {"lambda": "lam", "λ": "lam", "γ": "gamma", "ε": "epsilon"}
# The key to suggest for one that is often misplaced or misnamed.
SUGGESTED_KEYS = {
    **dict.fromkeys(("alpha", "α", "lr", "learning_rate", "step_size"), "optimizer.lr"),
    **dict.fromkeys(("gamma", "discount"), "method.gamma"),
    **{key: f"method.{key}" for key in ("lam", "n", "trace", "bootstrap")},
    **dict.fromkeys(("id", "env_id"), "env.id"),
    "max_episode_steps": "env.max_episode_steps",
    "epsilon": "policy.epsilon",
    "hidden": "head.hidden",
    "tilings": "features.tilings",
    "total_timesteps": "steps",
}
INHERITED = "_inherited"  # in a section whose kind was overridden: the keys written for the previous kind
TOML_HINT = "but configs are TOML: [table], then key = value."


class ConfigError(ValueError):
    """An invalid config or override."""


def suggest_name(name: str, options: Iterable[str] | Mapping[str, str]) -> str:
    """A sentence with the option closest to `name`, or with its value if `options` is a mapping."""
    labels = options if isinstance(options, Mapping) else {option: option for option in options}
    labels = {option.lower(): label for option, label in labels.items()}
    matches = difflib.get_close_matches(name.lower(), labels, n=1)
    return f" Did you mean {labels[matches[0]]}?" if matches else ""


def create_key_error(section: str, key: str, valid_keys: Sequence[str], kind: str = "") -> ConfigError:
    prefix = section and f"{section}."
    if key in TOP_KEYS and section:
        hint = f" {key} is a top-level key: in a file, put it above the first [table]."
    elif SUGGESTED_KEYS.get(key, prefix + key) != prefix + key:
        hint = f" Did you mean {SUGGESTED_KEYS[key]}?"
    else:
        hint = suggest_name(key, {name: prefix + name for name in valid_keys})
    if section == "env" and not hint:
        hint = f" An argument of the environment goes in env.kwargs.{key}."
    key_list = f"The keys{kind and ' of '}{kind} are: {', '.join(valid_keys)}."
    return ConfigError(f"Unknown key {prefix}{key}.{hint} {key_list}")


def normalize_key(key: str) -> str:
    key = unicodedata.normalize("NFKC", key).strip().lower().replace("-", "_")
    return KEY_ALIASES.get(key, key)


def normalize_table(table: Mapping[str, Any], prefix: str) -> Config:
    result: Config = {}
    for key, value in table.items():
        if normalize_key(key) in result:
            raise ConfigError(f"{prefix}{normalize_key(key)} is given twice, once as {key}.")
        result[normalize_key(key)] = copy.deepcopy(value)
    return result


def normalize_config(config: Mapping[str, Any]) -> Config:
    """A copy with canonical keys. `method = "n_step"` is shorthand for that section's kind."""
    result = normalize_table(config, "")
    for key, value in result.items():
        if key not in ROOT_KEYS:
            raise create_key_error("", key, ROOT_KEYS)
        if key in SECTIONS:
            table = {_get_shorthand_key(key): value} if isinstance(value, str) else value
            if not isinstance(table, Mapping):
                raise ConfigError(f"{key} must be a table, [{key}], got {value!r}.")
            result[key] = normalize_table(table, f"{key}.")
    return result


def _get_shorthand_key(section: str) -> str:
    return "id" if section == "env" else "kind"


def _split_key(dotted_key: str) -> list[str]:
    """Normalizes two levels only: deeper keys, such as those of env.kwargs, belong to the user."""
    parts = dotted_key.split(".")
    return [*map(normalize_key, parts[:2]), *parts[2:]]


def flatten_config(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """One table with dotted keys, such as optimizer.lr."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        path = ".".join(_split_key(f"{prefix}{key}"))
        result |= flatten_config(value, f"{path}.") if isinstance(value, Mapping) else {path: value}
    return result


def read_config(path: str | os.PathLike[str]) -> Config:
    path = Path(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise ConfigError(f"{path} looks like {path.suffix[1:].upper()}, {TOML_HINT}")
    if not path.is_file():
        hint = suggest_name(str(path), map(str, path.parent.glob("*.toml")))
        raise ConfigError(f"There is no config file {path}.{hint} An override is KEY=VALUE.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return normalize_config(tomllib.loads(text))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        lines = text.rstrip().split("\n")
        line = lines[min(error.lineno, len(lines)) - 1]
        raise ConfigError(f"{path} is not valid TOML: {error}: `{line.strip()}`. {_get_hint(line)}") from None


def _get_hint(line: str) -> str:
    if line.lstrip().startswith("```"):
        return "Remove the lines of backticks, which are Markdown fences."
    if re.match(r"\s*(---|[\w.-]+:(\s|$))", line):
        return f"This looks like YAML, {TOML_HINT}"
    if unprintable := [character for character in line if not character.isprintable() and character != "\t"]:
        return f"The line contains the invisible character U+{ord(unprintable[0]):04X}."
    return 'Strings need "straight quotes", numbers look like 0.5 or 1e6, and booleans are true and false.'


def parse_value(text: str) -> Any:
    """A TOML value, or else a Python literal (True, None, .5, 64,64), or else the string itself."""
    text = text.strip()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        pass
    try:
        value = ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError:
        return None if text.lower() in ("none", "null") else text
    return list(value) if isinstance(value, tuple) else value


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for text in arguments:
        key, _, value = map(str.strip, text.partition("="))
        if not (key and value):
            raise ConfigError(f"An override is KEY=VALUE with no spaces, such as steps=1000, got {text!r}.")
        overrides[key] = parse_value(value)
    return overrides


def apply_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A copy with dotted keys set. None removes a key. A new kind keeps the previous keys that it accepts."""
    result, values = normalize_config(config), {}
    for dotted_key, value in overrides.items():
        path = _split_key(dotted_key)
        if len(path) == 1 and path[0] in (*SECTIONS, "sweep") and isinstance(value, str):
            path.append(_get_shorthand_key(path[0]))
        values[tuple(path)] = value
    kinds_first = sorted(values.items(), key=lambda item: item[0][1:] != ("kind",))
    for (*parents, key), value in kinds_first:
        table = result
        for parent in parents:
            if not isinstance(table.get(parent), dict):
                table[parent] = {}
            table = table[parent]
        if key == "kind" and len(parents) == 1 and table.get("kind") not in (None, value):
            table[INHERITED] = [name for name in table if name not in ("kind", INHERITED)]
        elif key in table.get(INHERITED, ()):
            table[INHERITED].remove(key)
        table[key] = value
        if value is None:
            del table[key]
    return normalize_config(result)


def parse_arguments(arguments: Iterable[str]) -> Config:
    """The config of a command line's `[CONFIG] [KEY=VALUE ...]`."""
    texts = list(arguments)
    paths = [text for text in texts if "=" not in text or (text.endswith(".toml") and os.path.isfile(text))]
    overrides = parse_overrides(text for text in texts if text not in paths[:1])
    return apply_overrides(read_config(paths[0]) if paths else {}, overrides)
