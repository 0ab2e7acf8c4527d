"""Lays a struct out in its buffer: after the declared fields come its other numbers, arrays and structs."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from rl_torch.core import structs
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import StaticFlag, Struct, StructList, encode_string, is_builtin

SCALAR_FAMILIES = {bool: bool | np.bool_, int: int | np.integer, float: float | np.floating, str: str}
# Keys of `linked_objects`: the version of a user's code, and the members that compiled code reassigns.
CODE_VERSION, SWITCHED_NAMES = "code version", "switched names"
STRUCTS_BY_ADDRESS: weakref.WeakValueDictionary[int, Struct] = weakref.WeakValueDictionary()


class ArrayType(NamedTuple):
    dtype: np.dtype[Any]
    ndim: int


class KernelType(NamedTuple):
    result_type: type | None
    argument_types: tuple[type, ...]


class ListType(NamedTuple):
    item_type: StructType


class TupleType(NamedTuple):
    item_types: tuple[StructType, ...]


class Constant(NamedTuple):
    value: Any


class Member(NamedTuple):
    name: str
    type: Any  # bool, int, float, str, a class of this module, or None if compiled code cannot use it
    offset: int


class StructType(NamedTuple):
    """Everything about a struct that the generated code depends on."""

    owner: type[Struct]
    members: tuple[Member, ...]
    switched_names: tuple[str, ...]
    code_version: int  # 0 unless the struct runs a user's code

    def get_member(self, name: str) -> Member | None:
        return next((member for member in self.members if member.name == name), None)

    def find_user_class(self) -> type | None:
        """The first class that runs a user's code, among this struct and those that it links."""
        if self.code_version or not is_builtin(self.owner):
            return self.owner
        children = (child for member in self.members for child in _get_struct_types(member.type))
        return next(filter(None, map(StructType.find_user_class, children)), None)


def _get_struct_types(member_type: Any) -> tuple[StructType, ...]:
    if isinstance(member_type, TupleType):
        return member_type.item_types
    item_type = member_type.item_type if isinstance(member_type, ListType) else member_type
    return (item_type,) if isinstance(item_type, StructType) else ()


class KernelAddress:
    """A function that is compiled on its own. Other kernels call it through a pointer."""

    type: KernelType
    function_address: int
    struct_address: int


def get_scalar_type(value: Any) -> type | None:
    return next((scalar for scalar, family in SCALAR_FAMILIES.items() if isinstance(value, family)), None)


def get_address(struct: Struct) -> int:
    return struct.field_buffer.ctypes.data


def write_words(struct: Struct, start: int, values: list[Any]) -> range:
    """Returns their offsets."""
    for offset, value in enumerate(values, start):
        if isinstance(value, float | np.floating):
            struct.field_reals[offset] = float(value)
        else:
            struct.field_integers[offset] = encode_string(value) if isinstance(value, str) else int(value)
    return range(start, start + len(values))


def _get_visible_attributes(struct: Struct) -> dict[str, Any]:
    """The private attributes of this package's classes are for Python alone."""
    attributes = {name: value for name, value in vars(struct).items() if name[0] != "_"}
    if CODE_VERSION in struct.linked_objects:
        bases = (base for base in reversed(type(struct).__mro__) if not is_builtin(base))
        defaults = {name: value for base in bases for name, value in vars(base).items() if name[:2] != "__"}
        attributes = defaults | attributes | structs.get_user_attributes(struct)
    return {name: value for name, value in attributes.items() if name not in Struct.__annotations__}


def describe_value(value: Any, parents: tuple[Struct, ...] = ()) -> tuple[Any, list[Any], Any] | None:
    """The type of `value`, the words that represent it and their owner, if compiled code can use it."""
    match value:
        case Struct() if all(value is not parent for parent in parents):
            return link(value, parents), [get_address(value)], value
        case np.ndarray() if value.flags.carray and value.ndim and value.dtype.kind in "biufV":
            return ArrayType(value.dtype, value.ndim), [value.ctypes.data, *value.shape], value
        case KernelAddress():
            return value.type, [value.function_address, value.struct_address], value
        case StructList():
            if value.description is None:
                [item_type] = {link(item, parents) for item in value}
                addresses = np.array(list(map(get_address, value)))
                words = [addresses.ctypes.data, len(value)]
                value.description = ListType(item_type), words, (addresses, *value)
            return value.description
        case tuple() if all(isinstance(item, Struct) for item in value):
            item_types = tuple(link(item, parents) for item in value)
            return TupleType(item_types), list(map(get_address, value)), value
        case tuple() if all(type(item) in (bool, int, float, str) for item in value):
            return Constant(value), [], None
    return (scalar_type, [value], None) if (scalar_type := get_scalar_type(value)) else None


@functools.cache
def _get_field_members(owner: type[Struct]) -> tuple[list[Member], list[str]]:
    """Those that vary in compiled code, and the names of the static ones."""
    fields = {name: field for name, field in owner.declared_fields.items() if getattr(owner, name) is field}
    static_names = [name for name, field in fields.items() if isinstance(field, StaticFlag)]
    members = [Member(name, f.value_type, f.offset) for name, f in fields.items() if name not in static_names]
    return members, static_names


def link(struct: Struct, parents: tuple[Struct, ...] = ()) -> StructType:
    """Makes the buffer of `struct` describe it as it is now. Returns the type that compiled code sees."""
    owner, links, parents = type(struct), struct.linked_objects, (*parents, struct)
    fields, static_names = _get_field_members(owner)  # type: ignore[arg-type]
    members = [*fields, *(Member(name, Constant(getattr(struct, name)), 0) for name in static_names)]
    offset = len(owner.declared_fields)
    for name, value in sorted(_get_visible_attributes(struct).items()):
        if description := describe_value(value, parents):
            member_type, words, links[name] = description
            if offset + len(words) > structs.BUFFER_SIZE:
                raise CompileError(f"{owner.__name__} has too many attributes to compile. Use an array.")
            members.append(Member(name, member_type, offset))
            offset = write_words(struct, offset, words).stop
        elif name in vars(struct) and CODE_VERSION in links:  # so that no class attribute is taken for it
            members.append(Member(name, None, 0))
    STRUCTS_BY_ADDRESS[get_address(struct)] = struct
    return StructType(owner, tuple(members), links.get(SWITCHED_NAMES, ()), links.get(CODE_VERSION, 0))
