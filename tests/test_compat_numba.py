"""Each private API of numba, alone, so that a failure names the one that has changed."""

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rl_torch.compiler.loops import plain_range
from rl_torch.core.compat import numba as compat

I64 = ir.IntType(64)


def get_reciprocal(value):
    if value == 0:
        raise ValueError("value is 0")
    return 1 / value


def test_get_entry_points_and_emit_call_pass_on_results_and_errors():
    dispatcher = numba.njit("f8(f8)", **compat.ENTRY_OPTIONS)(get_reciprocal)
    entry_point, address = compat.get_entry_points(dispatcher)

    @intrinsic
    def call_address(typing, value):
        signature = types.float64(types.float64)
        return signature, lambda context, builder, _, args: compat.emit_call(
            context, builder, I64(address), signature, args
        )

    caller = numba.njit(lambda value: call_address(value))
    assert entry_point(2.0) == caller(2.0) == 0.5
    with pytest.raises(ValueError, match="value is 0"):
        caller(0.0)


def test_emit_array_views_what_get_array_data_gives():
    @intrinsic
    def view_as_matrix(typing, array, shape):
        matrix_type = array.copy(ndim=2)

        def generate(context, builder, signature, args):
            data = compat.get_array_data(context, builder, array, args[0])
            return compat.emit_array(
                context, builder, matrix_type, data, compat.unpack_tuple(builder, args[1])
            )

        return matrix_type(array, shape), generate

    assert (
        numba.njit(lambda array, shape: view_as_matrix(array, shape)[1].sum())(np.arange(6.0), (2, 3)) == 12
    )


def test_variables_memory_moves_and_declared_functions():
    @intrinsic
    def copy_absolute(typing, value):
        def generate(context, builder, signature, args):
            source, target = (compat.allocate_variable(builder, initial) for initial in (args[0], I64(0)))
            compat.emit_memory_move(builder, target, source, I64(1), 8)
            function = compat.declare_function(builder.module, ir.FunctionType(I64, [I64]), "llabs")
            return builder.call(function, [builder.load(target)])

        return types.int64(types.int64), generate

    assert numba.njit(lambda value: copy_absolute(value))(-7) == 7


def test_lower_iterator_step():
    @numba.njit
    def sum_range(start, stop, step):
        total = 0
        for value in plain_range(start, stop, step):
            total += value
        return total

    assert [sum_range(1, 8, 3), sum_range(5, 0, -2), sum_range(3, 3, 1)] == [12, 9, 0]


def test_inline_options_compile_no_python_wrapper():
    callee = numba.njit(**compat.INLINE_OPTIONS)(get_reciprocal)
    assert numba.njit(lambda value: callee(value))(4.0) == 0.25
    assert "cpython" not in next(iter(callee.inspect_llvm().values()))


def test_compile_errors():
    def import_module():
        import math

        return math.pi

    assert issubclass(compat.TypingError, compat.COMPILE_ERRORS)
    for function in (import_module, lambda: "text" + 1):
        with pytest.raises(compat.COMPILE_ERRORS):
            numba.njit(function)()


def test_clear_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    compat.clear_cache(numba.njit("f8(f8)", cache=True)(get_reciprocal))
    assert not numba.njit("f8(f8)", cache=True)(get_reciprocal).stats.cache_hits


def test_describe_processor_has_the_target_triple():
    from llvmlite import binding

    assert binding.get_process_triple() in compat.describe_processor()
