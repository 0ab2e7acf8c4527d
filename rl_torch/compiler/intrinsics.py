"""What generated code calls to reach a struct's members. A struct is a numba record over its buffer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from numba.types import int64

from rl_torch.compiler.layout import STRUCTS_BY_ADDRESS
from rl_torch.core.compat import numba as compat

I64 = ir.IntType(64)


def define_intrinsic(get_signature: Callable[..., Any], prefer_literal: bool = False) -> Callable[[Any], Any]:
    """Decorates `emit(context, builder, signature, *values)`. `get_signature` takes the values' types."""

    def decorate(emit: Any) -> Any:
        @functools.wraps(emit)
        def infer(typing: Any, *value_types: Any) -> Any:
            return get_signature(*value_types), lambda *call: emit(*call[:3], *call[3])

        # numba binds a call to this signature, whose first parameter it takes for `typing`.
        vars(infer)["__signature__"] = inspect.signature(functools.partial(emit, None, None))
        return intrinsic(prefer_literal=prefer_literal)(infer)

    return decorate


class HostError(Exception):
    """A kernel's error status. Creating it calls a `raises_in_python` method, which raises the real error."""

    def __new__(cls, struct_address: int, method_name: str) -> Any:
        return getattr(STRUCTS_BY_ADDRESS[struct_address], method_name)()


def define_struct(**fields: tuple[str, int]) -> Any:
    """The record type with the given (dtype, word offset) for each field."""
    formats: Any = {name: (dtype, 8 * offset) for name, (dtype, offset) in fields.items()} or {"_": ("i8", 0)}
    return numba.from_dtype(np.dtype(formats, align=True))


def define_array(dtype: Any, ndim: int) -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype, align=True)), ndim, "C")


def _load_word(builder: Any, struct: Any, offset: Any, is_constant: bool = True, word_type: Any = I64) -> Any:
    pointer = builder.gep(builder.bitcast(struct, I64.as_pointer()), [offset])
    word = builder.load(builder.bitcast(pointer, word_type.as_pointer()))
    if is_constant:  # so that LLVM need not load it again after every store
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


@define_intrinsic(lambda address, struct_type: struct_type.instance_type(int64, struct_type))
def cast_struct(context: Any, builder: Any, signature: Any, address: Any, struct_type: Any) -> Any:
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


@define_intrinsic(lambda struct: int64(struct))
def get_struct_address(context: Any, builder: Any, signature: Any, struct: Any) -> Any:
    return builder.ptrtoint(struct, I64)


def _define_link_loader(is_constant: bool) -> Any:
    @define_intrinsic(lambda struct, offset, member: member.instance_type(struct, int64, member))
    def load(context: Any, builder: Any, signature: Any, struct: Any, offset: Any, member_type: Any) -> Any:
        """The struct or the array that is linked at the word `offset` of `struct`."""

        def load_word(index: int, word_type: Any = I64) -> Any:
            return _load_word(builder, struct, builder.add(offset, I64(index)), is_constant, word_type)

        if not isinstance(result_type := signature.return_type, types.Array):
            return load_word(0, context.get_value_type(result_type))
        data = load_word(0, context.get_data_type(result_type.dtype).as_pointer())
        shape = [load_word(1 + axis) for axis in range(result_type.ndim)]
        return compat.emit_array(context, builder, result_type, data, shape)

    return load


load_link, load_switched_link = _define_link_loader(True), _define_link_loader(False)


@define_intrinsic(lambda addresses, index, item: item.instance_type(addresses, int64, item))
def load_item(context: Any, builder: Any, signature: Any, addresses: Any, index: Any, item_type: Any) -> Any:
    """The struct at `index` of a `StructList`."""
    data = compat.get_array_data(context, builder, signature.args[0], addresses)
    return _load_word(builder, data, index, True, context.get_value_type(signature.return_type))


@define_intrinsic(lambda struct, word, kernel, args: kernel.instance_type[0](struct, int64, kernel, args))
def call_kernel(context: Any, builder: Any, signature: Any, struct: Any, word: Any, _: Any, args: Any) -> Any:
    """Calls the kernel that is linked at `word`. The third argument lists its result and argument types."""
    result_type, *argument_types = signature.args[2].instance_type
    function, receiver = (_load_word(builder, struct, builder.add(word, I64(k))) for k in (0, 1))
    casts = zip(compat.unpack_tuple(builder, args), signature.args[3], argument_types, strict=True)
    values = [receiver, *(context.cast(builder, *cast) for cast in casts)]
    return compat.emit_call(context, builder, function, result_type(int64, *argument_types), values)


def reject_float(value: Any, name: str) -> Any:
    """Wraps what a user assigns to an integer attribute: numba would truncate a float that Python keeps."""


@overload(reject_float, prefer_literal=True)
def _reject_float(value, name):  # type: ignore[no-untyped-def]
    if isinstance(value, types.Float):
        attribute = getattr(name, "literal_value", "an integer attribute")
        raise compat.TypingError(f"{attribute} is assigned a float, so initialize it as one (0.0)")
    return lambda value, name: value
