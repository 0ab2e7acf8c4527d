"""Extracts the settings from a snapshot: the attributes that the objects' own code does not assign."""

import inspect
import math
import time
from typing import Any

import numpy as np

from rl_torch.core.digest import compute_digest
from rl_torch.core.snapshot.capture import Node, ObjectGraph, Snapshot
from rl_torch.core.structs import Struct

MAX_TEXT_LENGTH = 80
CODE_SUFFIX = ".__code__"

# A scalar is stored as itself, and anything else as a list of one string.
type Settings = dict[str, Any]


def summarize_value(value: Any) -> Any:
    """A setting in a form that is small, plain and comparable with `==`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or type(value) in (bool, int, str) or (type(value) is float and not math.isnan(value)):
        return value
    text = repr(_normalize_value(value))
    if len(text) > MAX_TEXT_LENGTH:
        text = f"{text[: MAX_TEXT_LENGTH - 20]}... (hash {compute_digest(text, length=10)})"
    return [text]


def _normalize_value(value: Any) -> Any:
    """Makes `(0, 1.0)`, `[0.0, 1]` and the same array equal."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_normalize_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _normalize_value(value[key]) for key in sorted(value, key=repr)}
    return int(value) if type(value) is float and value.is_integer() else value


def _is_timestamp(value: Any) -> bool:
    """A constructor's `time.time()` differs in every process, and is not a setting."""
    if type(value) is float and len(repr(value)) > 11 and value > 10:
        return 0 <= time.time() - value < 86_400 or 0 <= time.monotonic() - value < 600
    return type(value) is int and 0 <= time.time_ns() - value < 86_400 * 10**9


class SnapshotDescription:
    """`settings` has the roots' attributes, and `variables` the globals and class attributes that they use.

    `initial_state` has the attributes that are both assigned by `step` or `reset` and constructor parameters.
    """

    def __init__(self, graph: ObjectGraph, snapshot: Snapshot, groups: tuple[str, ...]) -> None:
        self.settings: Settings = {}
        self.variables: Settings = {}
        self.initial_state: Settings = {}
        self._nodes, self._root_names = snapshot["nodes"], graph.roots.keys()
        self._visited: set[int] = set()
        for group in groups:
            self._code_index = graph.code_indexes[group]
            for name in graph.groups[group]:
                self._add_value(self.settings, name, snapshot["roots"][name])
        for group in groups:
            self._code_index = graph.code_indexes[group]
            for key, variable in self._code_index.variables.items():
                if key in snapshot["variables"] and variable.name not in self._code_index.assigned_names:
                    self._add_value(self.variables, key, snapshot["variables"][key])

    def _add_value(self, output: Settings, path: str, encoded: Any) -> None:
        node = self._nodes[encoded[1]] if type(encoded) is tuple and encoded[0] == "ref" else Node(kind="")
        is_own_path = node.get("path") == path
        if node["kind"] == "cell":
            self._add_value(output, path, node["data"])
        elif node["kind"] not in ("object", "function", "ale"):
            if node["kind"] != "inert" and not _is_timestamp(encoded):
                output[path] = summarize_value(self._expand_value(encoded, set()))
        elif encoded[1] not in self._visited and (is_own_path or node["path"] not in self._root_names):
            self._visited.add(encoded[1])
            self._add_attributes(output, node)

    def _add_attributes(self, output: Settings, node: Node) -> None:
        path, attributes = node["path"], node["attributes"]
        if node["kind"] == "function":
            output[path + CODE_SUFFIX] = node["data"][0]
            self._add_value(output, f"{path}.defaults", node["data"][1])
        else:
            output[path] = _get_class_name(node)
        cls = self._code_index.classes.get(node["label"], object)
        fields = cls.declared_fields if issubclass(cls, Struct) else {}
        is_scheduled = attributes.get("schedule") is not None
        for name, encoded in attributes.items():
            if name in fields:
                if fields[name].is_setting and not (is_scheduled and name == getattr(cls, "scheduled", "")):
                    output[f"{path}.{name}"] = encoded
            elif name not in self._code_index.assigned_names or (fields and name == "schedule"):
                self._add_value(output, f"{path}.{name}", encoded)
            elif output is self.settings and name.lstrip("_") in _get_parameter_names(cls):
                self._add_value(self.initial_state, f"{path}.{name}", encoded)

    def _expand_value(self, encoded: Any, visited: set[int]) -> Any:
        """`encoded` as nested builtins, without generators' states and assigned attributes."""
        if type(encoded) is not tuple:
            return encoded
        match encoded:
            case "ref", index:
                node = self._nodes[index]
                if index in visited or node["path"] in self._root_names:
                    return _get_class_name(node)
                visited.add(index)
                return self._expand_node(node, visited)
            case "scalar", descr, content if content:
                return np.frombuffer(content, np.lib.format.descr_to_dtype(descr))[0].item()
            case "tuple", label, items:
                items = [self._expand_value(item, visited) for item in items]
                return sorted(items, key=repr) if label == "builtins:frozenset" else items
            case "enum", _, name, _:
                return name
        return [self._expand_value(part, visited) for part in encoded]

    def _expand_node(self, node: Node, visited: set[int]) -> Any:
        data: Any = node.get("data")
        match node["kind"]:
            case "sequence":
                items = [self._expand_value(item, visited) for item in data[0]]
                return sorted(items, key=repr) if node["label"] == "builtins:set" else items
            case "mapping":
                keys, values = ([self._expand_value(item, visited) for item in items] for items in data[:2])
                return sorted(zip(keys, values, strict=True), key=lambda pair: repr(pair[0]))
            case "array" if data[0] == "O":
                return [self._expand_value(item, visited) for item in data[2]]
            case "array" if len(data[2]) <= 512 and data[2]:
                return np.frombuffer(data[2], np.lib.format.descr_to_dtype(data[0])).reshape(data[1]).tolist()
            case "array" | "tensor":
                return f"array of shape {data[1]}, hash {compute_digest(data[2], length=10)}"
            case "view":
                return self._expand_value(data[2], visited), data[3:]
            case "bulk" | "buffer" | "count":
                return data
            case "cell" | "partial":
                return self._expand_value(data, visited)
            case "object" | "function":
                assigned, pairs = self._code_index.assigned_names, node["attributes"].items()
                settings = {name: v for name, v in pairs if name not in assigned and not _is_timestamp(v)}
                return _get_class_name(node), {k: self._expand_value(v, visited) for k, v in settings.items()}
        return _get_class_name(node)


def _get_class_name(node: Node) -> str:
    return node["label"].rpartition(":")[2].rpartition(".")[2]


def _get_parameter_names(cls: type) -> set[str]:
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    codes = [constructor.__code__ for constructor in constructors if inspect.isfunction(constructor)]
    return {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
