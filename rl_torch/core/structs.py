"""Objects with declared state, which Python and compiled code can both run.

A struct is an ordinary object whose declared fields are stored in one small buffer. Compiled code reads and
writes that same buffer, so `td.lam = 0.5` takes effect at once and nothing is copied back.
"""

import functools
import math
import zlib
from collections.abc import Callable, Container
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray

from rl_torch.core import validation

FloatArray = NDArray[np.float64]
BUFFER_SIZE = 192  # in 8-byte words: the declared fields, and then the members that the compiler links
# Counts the assignments, to any struct, after which a running loop may need other kernels.
CONFIGURATION_CHANGES = [0]


class Field[T]:
    """A declared number. Settings are validated when assigned, and the other fields are working state.

    A field that `is_transient` has no meaning between two steps, so checkpoints omit it.
    """

    value_type: ClassVar[type]
    is_setting: ClassVar[bool] = False
    is_transient = False
    offset: int

    def __init__(self, is_transient: bool = False) -> None:
        self.is_transient = is_transient

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.is_saved = name, not self.is_transient and name[0] != "_"

    def __get__(self, struct: Any, owner: Any = None) -> T:
        return self if struct is None else struct.field_integers[self.offset]  # type: ignore[return-value]

    def __set__(self, struct: Any, value: T) -> None:
        struct.field_integers[self.offset] = value


class Integer(Field[int]):
    value_type = int


class Flag(Field[bool]):
    value_type = bool

    def __get__(self, struct: Any, owner: Any = None) -> bool:
        return self if struct is None else struct.field_integers[self.offset] != 0  # type: ignore[return-value]


class StaticFlag(Flag):
    """A flag that is constant in compiled code, so that the branch that it excludes is not compiled."""

    def __init__(self) -> None:
        super().__init__(is_transient=True)


class Real(Field[float]):
    value_type = float

    def __get__(self, struct: Any, owner: Any = None) -> float:
        return self if struct is None else struct.field_reals[self.offset]  # type: ignore[return-value]

    def __set__(self, struct: Any, value: float) -> None:
        struct.field_reals[self.offset] = value


class Number(Real):
    """A setting in the closed range from `low` to `high`."""

    is_setting = True

    def __init__(self, low: float = -math.inf, high: float = math.inf) -> None:
        self.low, self.high = low, high

    def __set__(self, struct: Any, value: float) -> None:
        super().__set__(struct, validation.check_number(self.name, value, self.low, self.high))


class Positive(Real):
    is_setting = True

    def __set__(self, struct: Any, value: float) -> None:
        super().__set__(struct, validation.check_positive(self.name, value))


class Count(Integer):
    is_setting = True

    def __set__(self, struct: Any, value: int) -> None:
        super().__set__(struct, validation.check_integer(self.name, value))


class BoolField(Flag):
    is_setting = True

    def __set__(self, struct: Any, value: bool) -> None:
        if value not in (False, True):
            raise ValueError(f"{self.name} must be True or False, got {value!r}.")
        super().__set__(struct, bool(value))


def encode_string(text: str) -> int:
    """The integer that represents `text` in compiled code."""
    return zlib.crc32(text.encode())


class EnumField(Field[str]):
    value_type = str
    is_setting = True

    def __init__(self, *options: str) -> None:
        self.options = {encode_string(option): option for option in options}

    def __get__(self, struct: Any, owner: Any = None) -> str:
        return self if struct is None else self.options[struct.field_integers[self.offset]]  # type: ignore[return-value]

    def __set__(self, struct: Any, value: str) -> None:
        if value not in self.options.values():
            options = ", ".join(map(repr, self.options.values()))
            raise ValueError(f"{self.name} must be one of {options}, got {value!r}.")
        CONFIGURATION_CHANGES[0] += struct.field_integers[self.offset] != encode_string(value)
        struct.field_integers[self.offset] = encode_string(value)


def raises_in_python[T](method: Callable[[T], None]) -> Callable[[T], None]:
    """Marks a method that raises an error. A kernel returns to the host, which then calls the method."""
    method.raises_in_python = True  # type: ignore[attr-defined]
    return method


def compiled_as[F](replacement: Callable[..., Any]) -> Callable[[F], F]:
    """Makes the compiler take `replacement` for the decorated function."""

    def decorate(function: F) -> F:
        function.compiled_form = replacement  # type: ignore[attr-defined]
        return function

    return decorate


class StructList[T: Struct](list[T]):
    """Structs of one type, which compiled code can index. Once linked, it and their arrays stay the same."""

    description: Any = None  # the compiler's


class Struct:
    declared_fields: ClassVar[dict[str, Field[Any]]] = {}
    field_buffer: FloatArray
    field_reals: Any
    field_integers: Any
    linked_objects: dict[str, Any]  # keeps alive the objects whose addresses are in the buffer

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Of several bases, only one may add fields.
        inherited = max((getattr(base, "declared_fields", {}) for base in cls.__bases__), key=len)
        cls.declared_fields = fields = dict(inherited)
        for name, field in vars(cls).items():
            if isinstance(field, Field):
                field.offset = fields[name].offset if name in fields else len(fields)
                fields[name] = field

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        struct, buffer = super().__new__(cls), np.zeros(BUFFER_SIZE)
        struct.field_buffer, struct.linked_objects = buffer, {}
        struct.field_reals, struct.field_integers = buffer.data, buffer.view(np.int64).data
        return struct

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in Struct.__annotations__}
        words = {name: self.field_integers[field.offset] for name, field in self.declared_fields.items()}
        return state | {"_numbers": words}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_numbers" not in state:
            raise ValueError(
                f"This {type(self).__name__} was pickled by an earlier rl_torch. Unpickle it with that "
                "version, and transfer its state_dict()."
            )
        for name, word in state["_numbers"].items():
            self.field_integers[self.declared_fields[name].offset] = word
        vars(self).update({name: value for name, value in state.items() if name != "_numbers"})


def is_builtin(definition: Any) -> bool:
    """Whether this package defines the class or function."""
    return str(getattr(definition, "__module__", "")).startswith("rl_torch.")


@functools.cache
def _get_builtin_names(struct_class: type) -> frozenset[str]:
    builtin_bases = filter(is_builtin, struct_class.__mro__)
    return frozenset(name for base in builtin_bases for name in base.__annotations__)


def get_user_attributes(struct: Struct) -> dict[str, Any]:
    """The instance attributes that none of this package's classes declares with an annotation."""
    builtin_names = _get_builtin_names(type(struct))  # type: ignore[arg-type]
    return {name: value for name, value in vars(struct).items() if name not in builtin_names}


def get_state(struct: Struct, omitted_names: Container[str] = ()) -> dict[str, Any]:
    """A copy of a struct's public numbers and arrays, in types that `weights_only=True` loads."""
    state = {name: field.__get__(struct) for name, field in struct.declared_fields.items() if field.is_saved}
    for name, value in vars(struct).items():
        if name.startswith("_") or name in Struct.__annotations__ or name in omitted_names:
            continue
        if isinstance(value, np.ndarray) and value.dtype.kind in "bif":
            state[name] = torch.from_numpy(value.copy())
        elif isinstance(value, int | float | np.bool_ | np.integer | np.floating):
            state[name] = value.item() if isinstance(value, np.generic) else value
    return state


def set_state(struct: Struct, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if name in struct.declared_fields:
            struct.declared_fields[name].__set__(struct, value)
        elif not isinstance(value, torch.Tensor):
            setattr(struct, name, value)
        elif np.shape(getattr(struct, name, 0)) == value.shape != ():
            getattr(struct, name)[...] = value.numpy()  # in place: a kernel may hold its address
        else:
            setattr(struct, name, value.numpy().copy())
