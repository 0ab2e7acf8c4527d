"""Writes a snapshot into live objects.

It imports nothing and calls no constructor. An object that the run created is allocated empty, and only
if its class is pure Python and belongs to a package that the live objects already use.
"""

import array
import copy
import enum
import functools
import inspect
import itertools
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from rl_torch.core import structs
from rl_torch.core.introspection import MISSING, get_label, get_package
from rl_torch.core.randomness import create_generator, set_generator_state
from rl_torch.core.snapshot.capture import Encoder, Node, ObjectGraph, Snapshot, compute_bulk_digest
from rl_torch.core.snapshot.classification import VALUE_TYPES, get_attributes, get_slots

type Paths = Collection[str]
CONTAINER_TYPES = (tuple, frozenset, list, deque, set, dict, OrderedDict, defaultdict, Counter)
OTHER_TYPES = (object, types.SimpleNamespace, int, float, bool, str)  # scalars, as a defaultdict's factory
STDLIB_CLASSES: dict[str, Any] = {get_label(cls): cls for cls in (*CONTAINER_TYPES, *OTHER_TYPES)}


class UnresolvedError(Exception):
    """A saved object has no live counterpart and cannot be created. The attribute keeps its live value."""

    def __init__(self, is_failure: bool = True) -> None:
        self.is_failure = is_failure


def restore_snapshot(
    graph: ObjectGraph, snapshot: Snapshot, is_replayed: bool = False, skipped_paths: Paths = ()
) -> list[str]:
    """Returns the paths that could not be restored.

    Objects are matched by origin. If `is_replayed`, the live graph already has the saved structure, and they
    are matched by their current path, so that references from opaque objects stay valid.
    """
    decoder = Decoder(graph, snapshot["nodes"], is_replayed, skipped_paths)
    for name, encoded in snapshot["roots"].items():
        if name in graph.roots:
            decoder.try_decode(encoded, name)
    decoder.restore_variables(snapshot["variables"])
    for node in snapshot["nodes"]:
        if node["origin"] is not None and (value := decoder.decoded.get(id(node), MISSING)) is not MISSING:
            graph.origins[id(value)] = node["origin"], value
    return decoder.failures


class Decoder:
    def __init__(self, graph: ObjectGraph, nodes: list[Node], is_replayed: bool, skipped: Paths) -> None:
        self.graph, self.nodes, self.is_replayed = graph, nodes, is_replayed
        self.skipped_paths, self.code_indexes = skipped, graph.code_indexes.values()
        (encoder := Encoder(graph)).encode_graph()
        self.current_objects = encoder.objects_by_path
        self.decoded: dict[int, Any] = {}  # by node id; an object precedes its children, for cycles
        self.failures: list[str] = []
        self._claimed_ids: set[int] = set()

    def restore_variables(self, saved: dict[str, Any]) -> None:
        """Only variables that the live code uses are written. Restored objects may add some."""
        restored_keys: set[str] = set()
        while True:
            variables = {k: v for index in self.code_indexes for k, v in index.variables.items()}
            if not (keys := [key for key in saved if key in variables and key not in restored_keys]):
                return
            restored_keys.update(keys)
            for key in keys:
                value = self.try_decode(saved[key], key)
                if value is not MISSING and not _is_same_value(value, variables[key].get_value()):
                    try:
                        variables[key].set_value(value)
                    except AttributeError, TypeError:  # its class is immutable
                        self.failures.append(key)

    def try_decode(self, encoded: Any, path: str) -> Any:
        if path in self.skipped_paths:
            return MISSING
        try:
            return self.decode_value(encoded)
        except UnresolvedError as error:
            if error.is_failure:
                self.failures.append(path)
        except Exception:  # the live object may be of another shape, and its own code may raise anything
            self.failures.append(path)
        return MISSING

    def decode_value(self, encoded: Any) -> Any:
        if type(encoded) is not tuple:
            return encoded
        match encoded:
            case "ref", index:
                return self._decode_node(self.nodes[index])
            case "scalar", descr, content:
                return np.ndarray((), np.lib.format.descr_to_dtype(descr), content or b"\0")[()]
            case "enum", label, name, value:
                cls = self._find_class(label, enum.Enum)
                return cls[name] if name in cls.__members__ else cls(self.decode_value(value))
            case "tuple", label, items:
                cls = self._find_class(label, tuple | frozenset)
                if cls is torch.Size:
                    return cls(items)
                base: Any = tuple if issubclass(cls, tuple) else frozenset
                return base.__new__(cls, map(self.decode_value, items))
            case "method", owner, name if name in ("__next__", "__call__") or not name.startswith("__"):
                if inspect.isroutine(method := getattr(self.decode_value(owner), name, None)):
                    return method
            case "bound", owner, function:
                return types.MethodType(self.decode_value(function), self.decode_value(owner))
            case "value", name, fields:
                return VALUE_TYPES[name][2](self.decode_value(fields))
            case ("missing",):
                return MISSING
        raise UnresolvedError

    def _decode_node(self, node: Node) -> Any:
        if id(node) in self.decoded:
            return self.decoded[id(node)]
        live = self._claim_counterpart(node)
        try:
            self.decoded[id(node)] = value = getattr(self, f"_decode_{node['kind']}")(node, live)
        except Exception:
            self.decoded.pop(id(node), None)
            raise
        return value

    def _claim_counterpart(self, node: Node) -> Any:
        """The live object to restore `node` into, or None."""
        candidates = [self.graph.initial_objects.get(node["origin"] or "")]
        if self.is_replayed or node["kind"] in ("opaque", "inert", "state_dict", "function", "ale"):
            candidates.append(self.current_objects.get(node["path"]))
        has_own_label = node["kind"] in ("function", "definition")
        for live in candidates:
            if live is None or (id(live) in self._claimed_ids and not has_own_label):
                continue
            # A root, and a function given as a setting, may have been renamed or moved to another module.
            is_function = node["kind"] == "function" and inspect.isfunction(live)
            is_renamed = is_function or node["path"] in self.graph.roots
            is_renamed &= node["origin"] is not None and live is candidates[0]
            label = get_label(live if has_own_label else type(live))
            if is_renamed or label.partition(":")[2] == node["label"].partition(":")[2]:
                self._claimed_ids.add(id(live))
                return live
        return None

    def _find_definition(self, label: str) -> Any:
        classes = {k: v for index in self.code_indexes for k, v in index.classes.items()}
        if label in (known := STDLIB_CLASSES | classes):
            return known[label]
        module, _, name = label.partition(":")
        package = module.partition(".")[0]
        packages = {get_package(cls) for cls in classes.values()} | {"gymnasium", "rl_torch"}
        if package not in packages or package in sys.stdlib_module_names:
            raise UnresolvedError
        definition = sys.modules.get(module)
        for part in name.split("."):
            definition = getattr(definition, "__dict__", {}).get(part)
        is_user_code = any(index.is_user_module(module) for index in self.code_indexes)
        if get_label(definition) != label or not (is_user_code or isinstance(definition, type)):
            raise UnresolvedError
        return definition

    def _find_class(self, label: str, base: Any = object) -> Any:
        if not (isinstance(cls := self._find_definition(label), type) and issubclass(cls, base)):
            raise UnresolvedError
        return cls

    def _allocate_instance(self, node: Node) -> Any:
        cls = self._find_class(node["label"])
        base: Any = next(b for b in cls.__mro__ if b in STDLIB_CLASSES.values())
        if hasattr(cls, "__del__"):
            raise UnresolvedError
        try:
            instance = (structs.Struct if issubclass(cls, structs.Struct) else base).__new__(cls)
        except TypeError:  # it has native fields
            raise UnresolvedError from None
        for index in self.code_indexes:
            index.add_class(cls)
        return instance

    def _restore_attributes(self, node: Node, instance: Any) -> None:
        saved, path = node.get("attributes", {}), node["path"]
        failure_count = len(self.failures)
        for name, encoded in saved.items():
            if (value := self.try_decode(encoded, f"{path}.{name}")) is MISSING:
                continue
            if self._shadows_method(instance, name):
                self.failures.append(f"{path}.{name}")
            elif isinstance(instance, structs.Struct) and name in instance.declared_fields:
                structs.set_state(instance, {name: value})
            elif slot := get_slots(type(instance)).get(name):
                slot.__set__(instance, value)
            elif not _is_same_value(value, vars(instance).get(name, MISSING)):
                vars(instance)[name] = value
        for name in get_attributes(instance).keys() - saved.keys():
            if f"{path}.{name}" not in self.skipped_paths:
                getattr(instance, "__dict__", {}).pop(name, None)
        if node["kind"] == "object" and "data" in node:
            del self.failures[failure_count:]  # `load_state_dict` covers those

    def _shadows_method(self, instance: Any, name: str) -> bool:
        """A checkpoint may replace a method only where the live object or its code does."""
        is_method = inspect.isfunction(getattr(type(instance), name, None))
        is_unshadowed = is_method and name not in getattr(instance, "__dict__", ())
        return is_unshadowed and not any(name in index.assigned_names for index in self.code_indexes)

    def _decode_opaque(self, node: Node, live: Any) -> Any:
        if live is None:
            raise UnresolvedError(is_failure=False)  # the snapshot lists it, if it matters
        return live

    _decode_inert = _decode_remote = _decode_cache = _decode_opaque

    def _decode_bulk(self, node: Node, live: Any) -> Any:
        if live is None or compute_bulk_digest(live) != node["data"]:
            raise UnresolvedError
        return live

    def _decode_ale(self, node: Node, live: Any) -> Any:
        if live is not None and "data" in node:
            live.restoreState(sys.modules["ale_py"].ALEState(node["data"]))
        return self._decode_opaque(node, live)

    def _decode_object(self, node: Node, live: Any) -> Any:
        self.decoded[id(node)] = instance = self._allocate_instance(node) if live is None else live
        self._restore_attributes(node, instance)
        if "data" in node:
            self._decode_state_dict(node, instance)
        return instance

    def _decode_state_dict(self, node: Node, live: Any) -> Any:
        if live is None:
            prototypes = (p for p in self.graph.prototypes if get_label(type(p)) == node["label"])
            live = copy.deepcopy(next(prototypes, None))
        if not hasattr(live, "load_state_dict"):
            raise UnresolvedError
        live.load_state_dict(self.decode_value(node["data"]))
        return live

    def _decode_sequence(self, node: Node, live: Any) -> Any:
        items, max_length = node["data"]
        if live is None or getattr(live, "maxlen", None) != max_length:
            live = self._allocate_instance(node)
            if isinstance(live, deque):
                deque.__init__(live, (), max_length)
        self.decoded[id(node)] = live
        items = list(map(self.decode_value, items))
        if not isinstance(live, set) or live != set(items):  # an equal set keeps its iteration order
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(items)
        self._restore_attributes(node, live)
        return live

    def _decode_mapping(self, node: Node, live: Any) -> Any:
        keys, values, factory = node["data"]
        self.decoded[id(node)] = mapping = self._allocate_instance(node) if live is None else live
        items = list(zip(map(self.decode_value, keys), map(self.decode_value, values), strict=True))
        if factory is not None:
            mapping.default_factory = self.decode_value(factory)
        self._restore_attributes(node, mapping)
        mapping.clear()
        for key, value in items:
            mapping[key] = value
        return mapping

    def _decode_buffer(self, node: Node, live: Any) -> Any:
        typecode, content = node["data"]
        buffer = array.array(typecode, content) if typecode else bytearray(content)
        if live is None:
            return buffer
        live[:] = buffer
        return live

    def _decode_array(self, node: Node, live: Any) -> Any:
        descr, shape, content, is_fortran = node["data"]
        dtype = np.lib.format.descr_to_dtype(descr)
        saved = np.empty(shape, dtype, "F" if is_fortran else "C")
        if dtype.hasobject:
            for position, item in zip(np.ndindex(shape), content, strict=True):
                saved[position] = self.decode_value(item)
        elif saved.size:
            saved[...] = np.frombuffer(content, dtype).reshape(shape)
        if live is None or (live.shape, live.dtype) != (shape, dtype):
            return saved
        if live.tobytes() != saved.tobytes():
            if not live.flags.writeable:
                return saved
            live[...] = saved
        return live

    def _decode_view(self, node: Node, live: Any) -> Any:
        descr, shape, base, offset, strides = node["data"]
        base, dtype = self.decode_value(base), np.lib.format.descr_to_dtype(descr)
        if dtype.hasobject or base.dtype.hasobject:
            raise UnresolvedError
        view = np.ndarray(shape, dtype, base, offset, strides)
        return live if live is not None and live.__array_interface__ == view.__array_interface__ else view

    def _decode_tensor(self, node: Node, live: Any) -> Any:
        dtype, shape, content, device, requires_grad = node["data"]
        saved = torch.empty(shape, dtype=getattr(torch, dtype))
        saved.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
        if live is None or (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved.to(device).requires_grad_(requires_grad)
        if not torch.equal(live.detach().cpu().to_dense(), saved):
            live.detach().copy_(saved)
        return live

    def _decode_generator(self, node: Node, live: Any) -> Any:
        state, seed_sequence_state = self.decode_value(node["data"])
        created = create_generator(node["label"], state, seed_sequence_state)
        if isinstance(live, np.random.Generator) and not self.is_replayed and created is not None:
            # Its algorithm and its seed sequence cannot be assigned.
            live = live if _describe_bit_generator(live) == _describe_bit_generator(created) else None
        if (generator := created if live is None else live) is None:
            raise UnresolvedError
        set_generator_state(generator, state)
        return generator

    def _decode_definition(self, node: Node, live: Any) -> Any:
        return self._find_definition(node["label"]) if live is None else live

    def _decode_function(self, node: Node, live: Any) -> Any:
        if live is None and "<" in node["label"] and node["origin"] is None:
            raise UnresolvedError(is_failure=False)
        self.decoded[id(node)] = function = self._decode_definition(node, live)
        if not inspect.isfunction(function):
            raise UnresolvedError
        for name, encoded in node["attributes"].items():
            value = self.try_decode(encoded, f"{node['path']}.{name}")  # a cell is restored in place
            if value is not MISSING and not isinstance(value, types.CellType):
                vars(function)[name] = value
        self.try_decode(node["data"][1], f"{node['path']}.defaults")
        return function

    def _decode_cell(self, node: Node, live: Any) -> Any:
        self.decoded[id(node)] = cell = types.CellType() if live is None else live
        if (value := self.try_decode(node["data"], node["path"])) is not MISSING:
            cell.cell_contents = value
        return cell

    def _decode_partial(self, node: Node, live: Any) -> Any:
        function, args, keywords = self.decode_value(node["data"])
        partial: Any = functools.partial(function) if live is None else live
        partial.__setstate__((function, args, keywords, vars(partial)))
        return partial

    def _decode_count(self, node: Node, live: Any) -> Any:
        count = itertools.count(*node["data"])
        return live if repr(live) == repr(count) else count

    def _decode_iterator(self, node: Node, live: Any) -> Any:
        sequence, position = self.decode_value(node["data"][0]), node["data"][1]
        if not isinstance(sequence, list | tuple | range | str | np.ndarray):
            raise UnresolvedError
        iterator: Any = iter(sequence)
        if position is not None:
            iterator.__setstate__(position)
        return iterator


def _is_same_value(saved: Any, live: Any) -> bool:
    """An assignment of an equal value is skipped, since it would make the compiled engine rebuild."""
    return saved is live or (type(saved) is type(live) in (int, str, bytes) and saved == live)


def _describe_bit_generator(generator: Any) -> tuple[type, str]:
    return type(generator.bit_generator), repr(generator.bit_generator.seed_seq)
