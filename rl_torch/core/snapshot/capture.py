"""Encodes objects as a snapshot, which consists of builtin types only.

An encoded value is an atom or a tagged tuple. Each mutable object is one node, which `("ref", index)` refers
to, so aliases and cycles are preserved. A node's `origin` is the path that its object had when the run
started. It identifies the counterpart of the object among those that a later process constructs.
"""

import contextlib
import enum
import inspect
import io
import itertools
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np
import torch

from rl_torch.core.compat.gymnasium import GENERATOR_ATTRIBUTE
from rl_torch.core.digest import compute_digest
from rl_torch.core.introspection import MISSING, get_cell_contents, get_closure_cells, get_label, get_package
from rl_torch.core.randomness import get_generator_state
from rl_torch.core.snapshot.classification import VALUE_TYPES, classify_object, get_attributes, has_state_dict
from rl_torch.core.snapshot.code_index import CodeIndex

# Data beyond these sizes that has not changed since the start of the run is stored as a digest.
BULK_BYTES, BULK_LENGTH = 2**16, 1000
ATOM_TYPES = frozenset({type(None), bool, int, float, str, bytes})
COMMON_TYPES = frozenset({list, dict, np.ndarray})
MAX_DEPTH = 64  # of nested objects, so that encoding and decoding stay within the recursion limit


class Node(TypedDict, total=False):
    kind: str
    label: str  # of the type, or of the function or class itself
    path: str
    origin: str | None
    data: Any
    attributes: dict[str, Any]


class Snapshot(TypedDict):
    nodes: list[Node]
    roots: dict[str, Any]
    variables: dict[str, Any]
    opaque: dict[str, list[str]]  # for each group of roots, what could not be read


class ObjectGraph:
    """The objects that are reachable from `groups` of named roots. `excluded` objects are saved elsewhere.

    A graph that `is_standalone` stores all its data, and none of the variables that its code uses.
    """

    def __init__(
        self, groups: dict[str, dict[str, Any]], excluded: Iterable[Any] = (), is_standalone: bool = False
    ) -> None:
        self.is_standalone = is_standalone
        self.prototypes: list[Any] = []  # modules to copy, for a saved one of their class with no counterpart
        self.groups, self.excluded = groups, {id(instance): instance for instance in excluded}
        self.roots = {name: root for roots in groups.values() for name, root in roots.items()}
        packages = {get_package(base) for root in self.roots.values() for base in type(root).__mro__}
        self.code_indexes = {group: CodeIndex(packages) for group in groups}
        self.bulk_digests: dict[str, str] = {}
        self.origins: dict[int, tuple[str, Any]] = {}  # by id; the object keeps its id from being reused
        encoder = Encoder(self, is_initial=True)
        self.initial_snapshot, self.initial_objects = encoder.encode_graph(), encoder.objects_by_path
        self.initial_set_orders = encoder.set_orders

    def capture_snapshot(self, include_ale: bool = False) -> Snapshot:
        """ALE's `cloneState` omits the sticky action, so it is complete only directly before a reset."""
        return Encoder(self, include_ale=include_ale).encode_graph()


class Encoder:
    def __init__(self, graph: ObjectGraph, is_initial: bool = False, include_ale: bool = False) -> None:
        self.graph, self.is_initial, self.include_ale = graph, is_initial, include_ale
        self.nodes: list[Node] = []
        self.objects_by_path: dict[str, Any] = {}
        self.set_orders: dict[int, list[Any]] = {}
        self.code_index: CodeIndex  # of the current group
        self._indexes: dict[int, tuple[int, Any]] = {}
        self._root_names = {id(root): name for name, root in reversed(graph.roots.items())}
        self._opaque: list[str] = []
        self._depth = 0
        self._arrays: list[tuple[Node, Any]] = []  # and tensors, of the current group

    def encode_graph(self) -> Snapshot:
        snapshot = Snapshot(nodes=self.nodes, roots={}, variables={}, opaque={})
        variables = snapshot["variables"]
        for group, roots in self.graph.groups.items():
            self.code_index, self._opaque = self.graph.code_indexes[group], []
            snapshot["roots"] |= self._encode_attributes(roots, "")
            # Encoding a variable may add code, and so further variables.
            while not self.graph.is_standalone and self.code_index.variables.keys() - variables.keys():
                items = self.code_index.variables.items()
                values = {key: variable.get_value() for key, variable in items if key not in variables}
                variables |= self._encode_attributes(values, "")
            self._link_views()
            snapshot["opaque"][group] = self._opaque
        return snapshot

    def encode_value(self, value: Any, path: str) -> Any:
        cls = type(value)
        if cls in ATOM_TYPES:
            return value
        if id(value) in self._indexes:
            self.objects_by_path.setdefault(path, value)
            return "ref", self._indexes[id(value)][0]
        if value is MISSING:
            return ("missing",)
        if isinstance(value, np.generic):
            return "scalar", np.lib.format.dtype_to_descr(value.dtype), value.tobytes()
        if isinstance(value, enum.Enum):
            self.code_index.classes[get_label(cls)] = cls
            return "enum", get_label(cls), value.name, self.encode_value(value.value, path)
        if isinstance(value, tuple | frozenset):
            self.code_index.classes[get_label(cls)] = cls
            return "tuple", get_label(cls), self._encode_items(value, path)
        if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            owner = getattr(value, "__self__", None)
            if not (owner is None or inspect.ismodule(owner)):
                if inspect.isfunction(function := getattr(value, "__func__", None)):
                    self.code_index.add_function(function, include_closure=True)
                    if getattr(type(owner), value.__name__, None) is not function:  # made by MethodType
                        encoded_owner = self.encode_value(owner, f"{path}.self")
                        return "bound", encoded_owner, self.encode_value(function, path)
                return "method", self.encode_value(owner, f"{path}.self"), value.__name__
        for name, (value_type, to_plain_data, _) in VALUE_TYPES.items() if cls not in COMMON_TYPES else ():
            if isinstance(value, value_type):
                return "value", name, self.encode_value(to_plain_data(value), path)
        return "ref", self._add_node(value, self._root_names.get(id(value), path))

    def _encode_items(self, items: Iterable[Any], path: str) -> list[Any]:
        return [
            item if type(item) in ATOM_TYPES else self.encode_value(item, f"{path}[{index}]")
            for index, item in enumerate(items)
        ]

    def _encode_attributes(self, attributes: dict[str, Any], prefix: str) -> dict[str, Any]:
        return {name: self.encode_value(value, prefix + name) for name, value in attributes.items()}

    def _add_node(self, value: Any, path: str) -> int:
        if self.is_initial:
            self.graph.origins[id(value)] = path, value
        origin = self.graph.origins.get(id(value), (None,))[0]
        kind = "inert" if id(value) in self.graph.excluded else classify_object(value)
        node = Node(kind=kind, label=get_label(type(value)), path=path, origin=origin)
        index = len(self.nodes)
        self.nodes.append(node)
        self._indexes[id(value)], self.objects_by_path[path] = (index, value), value
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise RecursionError
            if kind != "inert" and not self._encode_bulk(node, value):
                self._encode_content(node, value, path)
        except Exception:  # an unusual object must not end the run
            self.nodes[index] = Node(kind="opaque", label=node["label"], path=path, origin=origin)
            self._encode_opaque(node, value, path)
        finally:
            self._depth -= 1
        return index

    def _encode_bulk(self, node: Node, value: Any) -> bool:
        if (origin := node["origin"]) is None or self.graph.is_standalone or not _is_bulk(node, value):
            return False
        digest = compute_bulk_digest(value)
        if self.is_initial and digest:
            self.graph.bulk_digests[origin] = digest
        if is_unchanged := digest is not None and self.graph.bulk_digests.get(origin) == digest:
            node["kind"], node["data"] = "bulk", digest
        return is_unchanged

    def _encode_content(self, node: Node, value: Any, path: str) -> None:
        match node["kind"]:
            case "remote":
                self._opaque.append(f"{path} (worker processes)")
                node["data"] = self.encode_value(value.observations, f"{path}.observations")
            case "state_dict":
                node["data"] = self.encode_value(value.state_dict(), f"{path}.state_dict()")
            case "buffer":
                node["data"] = getattr(value, "typecode", None), bytes(value)
            case "tensor":
                dtype, content = str(value.dtype).removeprefix("torch."), _get_tensor_bytes(value)
                node["data"] = dtype, tuple(value.shape), content, str(value.device), value.requires_grad
                self._arrays.append((node, value))
            case "generator":  # `spawn` needs the state of the seed sequence
                seed_sequence: Any = getattr(getattr(value, "bit_generator", None), "seed_seq", None)
                state = get_generator_state(value), getattr(seed_sequence, "state", None)
                node["data"] = self.encode_value(state, f"{path}.state")
            case "definition":
                node["label"] = get_label(value)
                if isinstance(value, type):
                    self.code_index.add_class(value, is_instantiated=True)
            case "cell":
                node["data"] = self.encode_value(get_cell_contents(value), f"{path}.cell_contents")
            case "cache":
                self.code_index.add_cache(value)
            case "partial":
                node["data"] = self.encode_value((value.func, value.args, value.keywords), path)
            case "count":  # only `repr` reads an `itertools.count` without advancing it
                fields = repr(value).removeprefix("count(").removesuffix(")").split(", ")
                node["data"] = [int(text) if text.lstrip("-").isdigit() else float(text) for text in fields]
            case "iterator":
                _, (sequence,), *position = value.__reduce__()
                node["data"] = self.encode_value(sequence, f"{path}.sequence"), next(iter(position), None)
            case kind:
                getattr(self, f"_encode_{kind}")(node, value, path)

    def _encode_opaque(self, node: Node, value: Any, path: str) -> None:
        self._opaque.append(f"{path} ({type(value).__name__})")

    def _encode_ale(self, node: Node, value: Any, path: str) -> None:
        if self.include_ale:
            node["data"] = value.cloneState(include_rng=True).serialize()
        else:
            self._encode_opaque(node, value, path)
        node["attributes"] = {
            "repeat_action_probability": value.getFloat("repeat_action_probability"),
            "max_num_frames_per_episode": value.getInt("max_num_frames_per_episode"),
        }

    def _encode_object(self, node: Node, value: Any, path: str) -> None:
        self.code_index.add_class(type(value))
        attributes = get_attributes(value)
        if isinstance(value, gym.Space):  # which creates its generator on first use
            attributes[GENERATOR_ATTRIBUTE] = value.np_random
        if id(value) not in self._root_names:  # else the environments within it are roots too
            attributes |= {k: v for k, v in getattr(value, "__dict__", {}).items() if k in ("env", "envs")}
        opaque_count = len(self._opaque)
        node["attributes"] = self._encode_attributes(attributes, f"{path}.")
        if has_state_dict(value):
            with contextlib.suppress(Exception):  # it may need a reset first
                state = value.state_dict()
                del self._opaque[opaque_count:]  # it covers those
                node["data"] = self.encode_value(state, f"{path}.state_dict()")

    def _encode_sequence(self, node: Node, value: Any, path: str) -> None:
        node["data"] = self._encode_items(value, path), getattr(value, "maxlen", None)
        self._encode_subclass_attributes(node, value, path)
        if isinstance(value, set):
            self.set_orders[id(value)] = order = list(value)
            is_unchanged = self.is_initial or self.graph.initial_set_orders.get(id(value)) == order
            rebuilt = set(order)
            is_reproducible = list(rebuilt) == order and sys.getsizeof(rebuilt) == sys.getsizeof(value)
            if not (is_unchanged or is_reproducible):
                self._opaque.append(f"{path} (the iteration order of a set)")

    def _encode_mapping(self, node: Node, value: Any, path: str) -> None:
        items = [
            self.encode_value(item, f"{path}[{key if type(key) in ATOM_TYPES else index!r}]")
            for index, (key, item) in enumerate(value.items())
        ]
        factory = self.encode_value(getattr(value, "default_factory", None), f"{path}.default_factory")
        node["data"] = self._encode_items(value, f"{path}.keys"), items, factory
        self._encode_subclass_attributes(node, value, path)

    def _encode_subclass_attributes(self, node: Node, value: Any, path: str) -> None:
        if hasattr(value, "__dict__"):
            self.code_index.add_class(type(value))
            node["attributes"] = self._encode_attributes(vars(value), f"{path}.")

    def _encode_array(self, node: Node, value: Any, path: str) -> None:
        if value.dtype.hasobject:
            node["data"] = "O", value.shape, self._encode_items(value.flat, path), False
            return
        is_fortran = bool(value.flags.f_contiguous and not value.flags.c_contiguous)
        node["data"] = np.lib.format.dtype_to_descr(value.dtype), value.shape, value.tobytes(), is_fortran
        self._arrays.append((node, value))

    def _link_views(self) -> None:
        """A view of another array in the snapshot must remain one, so that writes reach both."""
        ranges = []
        for node, view in self._arrays:
            base = getattr(view, "base", None)
            is_listed = isinstance(base, np.ndarray) and id(base) in self._indexes
            if base is not None and is_listed and base.flags.c_contiguous and view.size:
                offset, base_ref = view.ctypes.data - base.ctypes.data, ("ref", self._indexes[id(base)][0])
                node["kind"], node["data"] = "view", (*node["data"][:2], base_ref, offset, view.strides)
            elif ".state_dict()" not in node["path"]:
                ranges.append((*_get_address_range(view), node["origin"] is None, node["path"]))
        self._arrays.clear()
        # Other shared memory survives a restore only between original objects, which are written in place.
        for (_, end, is_new, _), (start, _, is_next_new, path) in itertools.pairwise(sorted(ranges)):
            if start < end and (is_new or is_next_new):
                self._opaque.append(f"{path} (memory shared with another array)")

    def _encode_function(self, node: Node, value: Any, path: str) -> None:
        node["label"] = get_label(value)
        self.code_index.add_function(value)
        node["attributes"] = self._encode_attributes(get_closure_cells(value) | vars(value), f"{path}.")
        defaults = self.encode_value((value.__defaults__, value.__kwdefaults__), f"{path}.defaults")
        node["data"] = _compute_code_digest(value.__code__), defaults
        if node["origin"] is None and "<" in value.__qualname__:  # created by the run: it has no counterpart
            self._encode_opaque(node, value, path)


def _is_bulk(node: Node, value: Any) -> bool:
    if node["kind"] in ("array", "tensor"):
        return bool(value.nbytes > BULK_BYTES) and ".state_dict()" not in node["path"]
    is_transition_table = node["path"].endswith(".P")
    return node["kind"] in ("sequence", "mapping") and (len(value) > BULK_LENGTH or is_transition_table)


def compute_bulk_digest(value: Any) -> str | None:
    """None for a container that cannot be pickled. The pickle is only hashed, never stored."""
    if isinstance(value, torch.Tensor):
        return compute_digest(_get_tensor_bytes(value), length=64)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return compute_digest(value, length=64)
    pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=5)
    pickler.fast = True  # without the memo, the output does not depend on object identities
    try:
        pickler.dump(value)
    except Exception:  # a user's `__reduce__` may raise anything
        return None
    return compute_digest(buffer.getvalue(), length=64)


def _get_address_range(array: Any) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    if array.layout is not torch.strided or not array.numel():
        return 0, 0
    last_offset = sum((size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True))
    return array.data_ptr(), array.data_ptr() + (last_offset + 1) * array.element_size()


def _get_tensor_bytes(tensor: torch.Tensor) -> bytes:
    if not tensor.numel():  # whose stride may be 0, for which `view` raises
        return b""
    return tensor.detach().cpu().to_dense().reshape(-1).clone().view(torch.uint8).numpy().tobytes()


def _compute_code_digest(code: types.CodeType) -> str:
    # The order of a frozenset depends on the process's hash seed.
    constants = [const for const in code.co_consts if not isinstance(const, frozenset)]
    constants = [_compute_code_digest(c) if isinstance(c, types.CodeType) else c for c in constants]
    return compute_digest(code.co_code, repr((constants, code.co_names)), length=12)
