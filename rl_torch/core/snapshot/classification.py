"""Decides how each type of object is represented in a snapshot."""

import array
import contextlib
import decimal
import fractions
import functools
import io
import itertools
import pathlib
import re
import struct
import types
import weakref
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, timedelta
from operator import attrgetter
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_torch.core.compat import gymnasium as compat
from rl_torch.core.introspection import LRU_CACHE_TYPE, get_label, get_package
from rl_torch.core.randomness import Generator
from rl_torch.core.structs import Struct

POINTER_SIZE = struct.calcsize("P")
cache_by_type: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(1024)

# Immutable types, by name: the type, its conversion to plain data, and the inverse.
VALUE_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "complex": (complex, repr, complex),
    "range": (range, attrgetter("start", "stop", "step"), lambda fields: range(*fields)),
    "slice": (slice, attrgetter("start", "stop", "step"), lambda fields: slice(*fields)),
    "fraction": (fractions.Fraction, str, fractions.Fraction),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "path": (pathlib.Path, str, pathlib.Path),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "timedelta": (timedelta, attrgetter("days", "seconds", "microseconds"), lambda args: timedelta(*args)),
    "dtype": (np.dtype, np.lib.format.dtype_to_descr, np.lib.format.descr_to_dtype),
    "device": (torch.device, str, torch.device),
}
DEFINITION_TYPES = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, type(np.sum), torch.dtype)
STATE_DICT_TYPES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
SEQUENCES: tuple[Any, ...] = ([], (), range(0), "", np.zeros(0))
ITERATOR_TYPES = tuple(type(iter(sequence)) for sequence in SEQUENCES)

# Labels of the classes that display, log or synchronise. Their objects do not affect a transition.
INERT_LABELS = re.compile(
    r"(logging|typing|matplotlib|tqdm|rich|tensorboard|torch\.utils\.tensorboard|wandb)[.:]"
    r"|_?thread(ing)?:(lock|_?RLock|Condition|Event|Thread)$|re:Pattern|_?csv:(writer|DictWriter)"
    r"|pygame.*:(Surface|Clock|Font)$|numba\.(core\.registry|np\.ufunc)"
)
TYPING_TYPES = (types.GenericAlias, types.EllipsisType, types.NotImplementedType)
INERT_TYPES = (*TYPING_TYPES, weakref.ref, types.MethodDescriptorType, gym.envs.registration.EnvSpec)

# The attributes that a snapshot omits, by the class that has them: links between layers, and caches.
IGNORED_ATTRIBUTES: dict[Any, set[str]] = {
    gym.Env | gym.vector.VectorEnv: {"spec", "metadata", "render_mode", *compat.METADATA_ATTRIBUTES},
    gym.Wrapper | gym.vector.VectorWrapper: {"env", *compat.WRAPPER_SPEC_ATTRIBUTES},
    gym.vector.SyncVectorEnv: {"envs", "env_fns"},
    gym.wrappers.PassiveEnvChecker: compat.ENV_CHECKER_ATTRIBUTES,
    Struct: set(Struct.__annotations__),
}


def has_state_dict(instance: Any) -> bool:
    return all(callable(getattr(type(instance), name, None)) for name in ("state_dict", "load_state_dict"))


@cache_by_type
def get_slots(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


@cache_by_type
def is_pure_python(cls: type) -> bool:
    """Whether all the state of an instance is in its attributes. `pickle` applies the same size test."""
    pointer_count = len(get_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    has_native_fields = cls.__basicsize__ > object.__basicsize__ + POINTER_SIZE * pointer_count
    return not (has_native_fields or cls.__itemsize__ or hasattr(cls, "__del__"))


def get_attributes(instance: Any) -> dict[str, Any]:
    attributes = dict(getattr(instance, "__dict__", {}))
    for name, slot in get_slots(type(instance)).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            attributes[name] = slot.__get__(instance)
    if isinstance(instance, Struct):
        attributes |= {name: field.__get__(instance) for name, field in instance.declared_fields.items()}
    ignored_names = _get_ignored_names(type(instance))
    return {name: value for name, value in attributes.items() if name not in ignored_names}


@cache_by_type
def _get_ignored_names(cls: type) -> set[str]:
    names = set().union(*(names for base, names in IGNORED_ATTRIBUTES.items() if issubclass(cls, base)))
    is_table_cache = isinstance(getattr(cls, "P", None), functools.cached_property)
    return names | {"P"} if is_table_cache and get_package(cls.P) == "rl_torch" else names  # type: ignore[attr-defined]


def classify_object(value: Any) -> str:
    """The kind of snapshot node for a mutable object or a definition. "opaque" state cannot be read."""
    if isinstance(value, io.IOBase):  # a position in an input is state, and one in a log is not
        return "opaque" if not value.closed and value.readable() and not value.writable() else "inert"
    return _classify_type(type(value))


@cache_by_type
def _classify_type(cls: type) -> str:
    by_base: dict[Any, str] = {
        DEFINITION_TYPES: "definition",
        INERT_TYPES: "inert",
        np.ma.MaskedArray: "opaque",
        np.ndarray: "array",
        torch.Tensor: "tensor",
        Generator: "generator",
        STATE_DICT_TYPES: "state_dict",
        (list, deque, set): "sequence",
        dict: "mapping",
        (bytearray, array.array): "buffer",
        types.FunctionType: "function",
        types.CellType: "cell",
        functools.partial: "partial",
        LRU_CACHE_TYPE: "cache",
        itertools.count: "count",
        ITERATOR_TYPES: "iterator",
        gym.vector.AsyncVectorEnv: "remote",
    }
    # A method's attributes lead to the addresses in its kernels, which no other process can use.
    if issubclass(cls, Struct) and hasattr(cls, "state_dict"):
        return "state_dict"
    if getattr(cls, "is_built_by_engine", False) is True:
        return "inert"
    for base, name in by_base.items():
        if issubclass(cls, base):
            return name
    if cls.__name__ == "ALEInterface" and get_package(cls) == "ale_py":
        return "ale"
    if INERT_LABELS.match(get_label(cls)):
        return "inert"
    is_env = issubclass(cls, gym.Env | gym.vector.VectorEnv) and hasattr(cls, "__del__")
    return "object" if is_env or is_pure_python(cls) else "opaque"
