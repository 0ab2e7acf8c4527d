"""Digests of the user's code that a sweep runs, to detect edits between invocations. Nothing is imported."""

import ast
import contextlib
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from rl_torch.experiments.config.parsing import Config
from rl_torch.experiments.sweeps import user_modules

LIBRARIES = {"__main__", "rl_torch", "gymnasium", "torch", *sys.stdlib_module_names}
ENTRY_POINT = re.compile(r"([\w.]+):\S+")
Definition = ast.ClassDef | ast.FunctionDef


class Source(NamedTuple):
    """`is_local` is whether it is the user's code, and not an installed package or a registration."""

    location: str
    digest: str
    is_local: bool


def collect_sources(configs: Iterable[Config]) -> dict[str, Source]:
    """By name: the modules and registrations that `configs` name, and the local modules that they import."""
    collector = _SourceCollector()
    for text in sorted({text for config in configs for text in user_modules.list_strings(config)}):
        if text in gym.registry:
            collector.add_registration(gym.registry[text])
        else:
            collector.add_entry_point(text)
    return collector.sources


def digest_environments(configs: Iterable[Config]) -> dict[str, str]:
    """For each `env.id` that the user's code defines, one digest of that code."""
    digests = {}
    for env_id in sorted({str(config.get("env", {}).get("id")) for config in configs}):
        if parts := sorted(s.digest for s in collect_sources([{"id": env_id}]).values() if s.is_local):
            digests[env_id] = _compute_digest("".join(parts).encode())
    return digests


class _SourceCollector:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.named_packages: set[str] = set()  # these are followed even if they are installed

    def add_registration(self, spec: Any) -> None:
        entry_point = getattr(spec.entry_point, "func", spec.entry_point)  # it may be a functools.partial
        keywords = getattr(spec.entry_point, "keywords", {})
        arguments = [entry_point, keywords, spec.kwargs, spec.max_episode_steps]
        digest = _compute_digest(json.dumps(arguments, default=_convert_to_json, skipkeys=True).encode())
        self.sources[f"gym.register:{spec.id}"] = Source(f"The registration of {spec.id}", digest, False)
        if isinstance(entry_point, str):
            self.add_entry_point(entry_point)
        elif (module := getattr(entry_point, "__module__", None)) == "__main__":
            self._add_script_object(entry_point)
        elif module:
            self._add_named_module(module)

    def add_entry_point(self, text: str) -> None:
        if not (match := ENTRY_POINT.fullmatch(text)):
            return
        if match[1] != "__main__":
            self._add_named_module(match[1])
        elif target := getattr(sys.modules["__main__"], text.partition(":")[2].partition(".")[0], None):
            self._add_script_object(target)

    def _add_named_module(self, name: str) -> None:
        self.named_packages.add(name.partition(".")[0])
        self._add_module(name)

    def _add_module(self, name: str) -> None:
        if name.partition(".")[0] in LIBRARIES:
            return
        for module, path in _locate_module(name):
            is_local = not user_modules.is_installed(path)
            if module in self.sources or not (is_local or module.partition(".")[0] in self.named_packages):
                continue
            content = path.read_bytes()
            self.sources[module] = Source(str(path), _compute_digest(content), is_local)
            with contextlib.suppress(SyntaxError, ValueError):  # the worker that imports it reports the error
                package = module if path.stem == "__init__" else module.rpartition(".")[0]
                self._add_dependencies([ast.parse(content)], package)

    def _add_script_object(self, target: Any) -> None:
        """The script also holds the call to `rl.sweep`, which is edited to add values, so it is sliced."""
        name = getattr(target, "__name__", type(target).__name__)
        if (key := f"__main__:{name}") in self.sources:
            return
        path = Path(getattr(sys.modules["__main__"], "__file__", ""))
        nodes = _slice_script(ast.parse(path.read_bytes()), target) if path.is_file() else []
        texts = [ast.unparse(node) for node in nodes] or list(_get_interactive_sources(target))
        location = f"{name} in {path}" if path.is_file() else name
        self.sources[key] = Source(location, _compute_digest("\n".join(texts).encode()), True)
        self._add_dependencies(nodes, package="")

    def _add_dependencies(self, trees: Iterable[ast.AST], package: str) -> None:
        for tree in trees:
            constants = [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)]
            # As in gym.register(entry_point="module:Class").
            entry_points = [match[1] for match in map(ENTRY_POINT.fullmatch, constants) if match]
            for name in [*user_modules.find_imports(tree, package), *entry_points]:
                self._add_module(name)


def _locate_module(name: str) -> Iterator[tuple[str, Path]]:
    """The source files that importing `name` runs: those of its parent packages, and its own."""
    module, *children = name.split(".")
    spec = user_modules.find_top_level_spec(module)
    while spec:
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield module, Path(spec.origin)
        if not (children and spec.submodule_search_locations):
            return
        child = children.pop(0)
        module, spec = f"{module}.{child}", PathFinder.find_spec(child, list(spec.submodule_search_locations))


def _slice_script(tree: ast.Module, target: Any) -> list[ast.AST]:
    """The definition of `target`, and the global statements that it depends on, transitively."""
    name = getattr(target, "__name__", type(target).__name__)
    line = getattr(getattr(target, "__code__", None), "co_firstlineno", None)
    nodes: list[ast.AST] = [
        node
        for node in ast.walk(tree)
        if (isinstance(node, Definition) and node.name == name)
        or (isinstance(node, ast.Lambda) and node.lineno == line)
    ]
    bindings = list(_find_global_bindings(tree))
    for node in nodes:  # it grows as dependencies are found
        names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
        used = {part.id for part in names} - {part.id for part in names if isinstance(part.ctx, ast.Store)}
        used -= {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
        for bound_name, statement in bindings:
            if bound_name in used and statement not in nodes:
                nodes.append(statement)
    return nodes


def _find_global_bindings(parent: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Definition):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (((alias.asname or alias.name).partition(".")[0], node) for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((part.id, node) for part in ast.walk(target) if isinstance(part, ast.Name))
        else:
            yield from _find_global_bindings(node)


def _get_interactive_sources(target: Any) -> Iterator[str]:
    """A notebook keeps the source of functions, but not of classes."""
    for function in vars(target).values() if isinstance(target, type) else [target]:
        with contextlib.suppress(OSError, TypeError):
            yield inspect.getsource(function)


def _convert_to_json(value: Any) -> Any:
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    return value.tolist() if is_array else getattr(value, "__qualname__", type(value).__qualname__)


def _compute_digest(content: bytes) -> str:
    """Git may convert line endings on checkout, which changes no behaviour."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
