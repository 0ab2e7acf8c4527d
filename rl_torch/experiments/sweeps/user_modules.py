"""Finds the user's code that a config names, to send it to workers."""

import ast
import contextlib
import importlib.util
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_torch.core import validation
from rl_torch.experiments.config.parsing import Config

MAX_BYTES = 50 * 2**20


class ScriptObjects:
    """What `config` names that a worker cannot import: the calling script's classes and environments."""

    def __init__(self, config: Config) -> None:
        strings, namespace = list_strings(config), vars(sys.modules["__main__"])
        names = [text.partition(":")[2].partition(".")[0] for text in strings if text.startswith("__main__:")]
        self.objects = {name: namespace[name] for name in names if name in namespace}
        self.env_specs = {text: gym.registry[text] for text in strings if text in gym.registry}

    def install_objects(self) -> None:
        vars(sys.modules["__main__"]).update(self.objects)
        gym.registry.update(self.env_specs)


def list_strings(value: Any) -> list[str]:
    """The strings in nested dicts and lists."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in list_strings(item)]
    return [value.strip()] if isinstance(value, str) else []


def copy_modules(configs: list[Config], destination: Path) -> None:
    """Copies the .py files of the modules that `configs` name or import, except for installed packages."""
    pending = {name for config in configs for name in _find_named_modules(config)}
    visited, files = {"rl_torch"}, {}
    while pending:
        if (name := pending.pop().partition(".")[0]) not in visited:
            visited.add(name)
            for root, path in _find_source_files(name):
                files[path.relative_to(root)] = path
                with contextlib.suppress(SyntaxError, ValueError):  # the worker that imports it reports these
                    pending.update(find_imports(ast.parse(path.read_bytes())))
    size = sum(path.stat().st_size for path in files.values())
    validation.check_size_limit("bytes of your own modules", size, MAX_BYTES, "Install them on every node.")
    for relative_path, path in files.items():
        (destination / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination / relative_path)


def find_top_level_spec(name: str) -> ModuleSpec | None:
    """Searches where a config's modules are imported from: `sys.path`, then the working directory."""
    if name.isidentifier():
        with contextlib.suppress(ValueError):  # it is loaded, and has no __spec__
            return importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
    return None


def is_installed(path: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(path.is_relative_to, roots))


def find_imports(tree: ast.AST, package: str = "") -> Iterator[str]:
    """The dotted names that `tree` imports. Each may be a module. Relative ones need `package`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import outside a package
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def _find_named_modules(config: Config) -> Iterator[str]:
    for target in [*list_strings(config), *(s.entry_point for s in ScriptObjects(config).env_specs.values())]:
        if not isinstance(target, str):
            yield getattr(target, "__module__", "")
        elif ":" in target:
            yield target.partition(":")[0]


def _find_source_files(name: str) -> Iterator[tuple[Path, Path]]:
    """The import root and the path of each file of a top-level module that is not installed."""
    locations: list[str | None] = []
    if name == "__main__":  # its classes are pickled by value, but the modules that it imports are not
        locations = [getattr(sys.modules[name], "__file__", None)]
    elif spec := find_top_level_spec(name):
        locations = [*spec.submodule_search_locations] if spec.submodule_search_locations else [spec.origin]
    for location in map(Path, filter(None, locations)):
        if location.exists() and not is_installed(location):
            paths = location.rglob("*.py") if location.is_dir() else [location]
            yield from ((location.parent, path) for path in paths if path.suffix == ".py")
