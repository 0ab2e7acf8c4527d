"""Keeps compiled code consistent with a user's subclass of a method or an optimizer."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rl_torch.compiler import layout, sources
from rl_torch.core.structs import Struct, is_builtin

_versions: dict[Any, tuple[int, Any]] = {}
_counter = itertools.count(1)


def list_class_functions(cls: type) -> list[Any]:
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    members = [getattr(member, "fget", getattr(member, "__func__", member)) for member in members]
    return [member for member in members if inspect.isfunction(member) and member.__name__ != "__init__"]


def _is_constant(value: Any) -> bool:
    return bool(layout.get_scalar_type(value)) or isinstance(value, tuple | np.ndarray)


def create_readers(functions: list[Any]) -> list[Callable[[], Any]]:
    """A getter for each global and closure variable that `functions`, or those that they call, may read."""
    readers: list[Callable[[], Any]] = []
    pending, visited = list(functions), set()
    while pending:
        function = pending.pop()
        if function in visited or is_builtin(function) or not sources.is_compiled_with_caller(function):
            continue
        visited.add(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, value in sources.get_outer_variables(function).items():
            read = partial(getattr, cells[name], "cell_contents") if name in cells else None
            readers.append(read or partial(function.__globals__.get, name))
            if inspect.isfunction(value):
                pending.append(value)
            elif inspect.ismodule(value) or isinstance(value, type):
                for key in sorted(sources.get_used_names(function.__code__) & vars(value).keys()):
                    if _is_constant(member := vars(value)[key]):
                        readers.append(partial(getattr, value, key, None))
                    elif inspect.isfunction(member):
                        pending.append(member)
    return readers


class UserCode:
    """Plain attributes are copied in and out around each call. What compilation froze is watched."""

    def __init__(self, struct: Struct) -> None:
        self.struct, cls = struct, type(struct)
        self.functions = list_class_functions(cls)
        self.readers = create_readers(self.functions)
        self.snapshot = self._read_frozen_values()
        # The functions are kept with their version, so that their ids are not reused.
        version, _ = _versions.setdefault((cls, *self.snapshot), (next(_counter), self.functions))
        struct.linked_objects[layout.CODE_VERSION] = version
        self.bases = [(vars(base), dict(vars(base))) for base in cls.__mro__[:-1] if not is_builtin(base)]

    def attach(self) -> None:
        """Called once the struct has its ops."""
        members, first_offset = layout.link(self.struct).members, len(self.struct.declared_fields)
        self.scalars = [m for m in members if isinstance(m.type, type) and m.offset >= first_offset]
        self.description = self._describe_attributes()

    def _read_frozen_values(self) -> list[Any]:
        def get_key(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return value.tobytes()
            return repr(value) if _is_constant(value) else id(value)

        return [*map(id, self.functions), *(get_key(read()) for read in self.readers)]

    def _describe_attributes(self) -> list[Any]:
        values = vars(self.struct).values()
        return [type(v) if isinstance(v, int | float | str | np.generic) else id(v) for v in values]

    def is_stale(self) -> bool:
        if self._describe_attributes() != self.description or self._read_frozen_values() != self.snapshot:
            return True
        return any(len(new) != len(old) or any(new[k] is not old[k] for k in old) for new, old in self.bases)

    def push_attributes(self) -> None:
        for name, _, offset in self.scalars:
            layout.write_words(self.struct, offset, [getattr(self.struct, name)])

    def pull_attributes(self) -> None:
        struct = self.struct
        for name, scalar_type, offset in self.scalars:
            if scalar_type is not str:
                value = struct.field_reals[offset] if scalar_type is float else struct.field_integers[offset]
                if value != (previous := getattr(struct, name)):
                    setattr(struct, name, type(previous)(value))
