"""The private APIs of numba that this package uses. They are all outside `numba.extending`."""

from collections.abc import Sequence
from typing import Any

from numba.core import cgutils, errors, imputils
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

COMPILE_ERRORS = (errors.NumbaError, errors.UnsupportedBytecodeError)
TypingError = errors.TypingError
# Options for a function that only compiled code calls, and for one that Python calls too.
INLINE_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
ENTRY_OPTIONS = {"no_cfunc_wrapper": True}

allocate_variable, declare_function = cgutils.alloca_once_value, cgutils.get_or_insert_function
unpack_tuple, emit_memory_move = cgutils.unpack_tuple, cgutils.raw_memmove
lower_iterator_step = imputils.iternext_impl(imputils.RefType.UNTRACKED)


def describe_processor() -> str:
    return repr(cpu_target.target_context.codegen().magic_tuple())


def clear_cache(dispatcher: Any) -> None:
    dispatcher._cache.flush()


def get_entry_points(dispatcher: Any) -> tuple[Any, int]:
    """For the one compiled signature: its Python callable, and its address for `emit_call`."""
    [compiled] = dispatcher.overloads.values()
    return compiled.entry_point, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def emit_call(context: Any, builder: Any, address: Any, signature: Any, arguments: Sequence[Any]) -> Any:
    """Calls the compiled function at `address`. If its status is an error, the caller returns that status."""
    convention, result_type = context.call_conv, signature.return_type
    function_type = convention.get_function_type(result_type, signature.args)
    pointer = builder.inttoptr(address, function_type.as_pointer())
    status, result = convention.call_function(builder, pointer, result_type, signature.args, arguments)
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    return result


def emit_array(context: Any, builder: Any, array_type: Any, data: Any, shape: list[Any]) -> Any:
    """A C-contiguous array over `data`, with no reference count."""
    strides = [shape[0].type(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))]
    for extent in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], extent))
    array = context.make_array(array_type)(context, builder)
    return populate_array(array, data, shape, strides, strides[-1], meminfo=None)._getvalue()


def get_array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data
