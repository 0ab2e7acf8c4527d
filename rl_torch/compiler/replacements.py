"""The compiled forms of functions that Python runs through NumPy or torch."""

import math
from typing import Any

import torch
from llvmlite import ir
from numba import types

from rl_torch.compiler import simd, weight_view
from rl_torch.compiler.intrinsics import define_intrinsic
from rl_torch.compiler.simd import SIMD_WIDTH, broadcast, load, offset_pointer, reduce_sum, store
from rl_torch.core import vectors
from rl_torch.core.random_generator import RandomGenerator
from rl_torch.core.structs import FloatArray


def get_common_length(first: FloatArray, second: FloatArray) -> int:
    if len(first) != len(second):
        raise ValueError("The vectors differ in length.")
    return len(first)


def copy(target: FloatArray, source: FloatArray) -> None:
    for i in range(get_common_length(target, source)):
        target[i] = source[i]


def fill(target: FloatArray, value: float) -> None:
    for i in range(len(target)):
        target[i] = value


def dot(left: FloatArray, right: FloatArray) -> float:
    n, sums = get_common_length(left, right), broadcast(0.0, left)
    for i in range(0, n, SIMD_WIDTH):
        sums += load(offset_pointer(left, 0), i, n) * load(offset_pointer(right, 0), i, n)
    return reduce_sum(sums)


def add_scaled(target: FloatArray, scale: float, source: FloatArray) -> None:
    n, y = get_common_length(target, source), offset_pointer(target, 0)
    for i in range(0, n, SIMD_WIDTH):
        store(y, i, n, load(y, i, n) + scale * load(offset_pointer(source, 0), i, n))


def is_within_bounds(vector: FloatArray, low: FloatArray, high: FloatArray) -> bool:
    within = True
    for i in range(get_common_length(vector, low)):
        within &= (low[i] <= vector[i]) & (vector[i] <= high[i])
    return within


def find_maximum(values: FloatArray, mask: FloatArray) -> float:
    largest = -math.inf
    for i in range(get_common_length(values, mask)):
        largest = max(largest, values[i] if mask[i] else -math.inf)
    return largest


@define_intrinsic(lambda function, state: types.float64(types.int64, types.int64))
def _call_generator(context: Any, builder: Any, signature: Any, function: Any, state: Any) -> Any:
    next_double = ir.FunctionType(ir.DoubleType(), [state.type])
    return builder.call(builder.inttoptr(function, next_double.as_pointer()), [state])


def random(self: RandomGenerator) -> float:
    return _call_generator(self.function_address, self.state_address)


VECTOR_FUNCTIONS = copy, fill, dot, add_scaled, is_within_bounds, find_maximum
REPLACEMENTS: dict[Any, Any] = {getattr(vectors, f.__name__): f for f in VECTOR_FUNCTIONS}
REPLACEMENTS[RandomGenerator.random] = random
# For per-weight rules: the module and the name of each replacement.
COMPOSITE_NAMES = "maximum", "minimum", "clamp", "where", "sign", "square"
TORCH_FUNCTIONS = {
    **{getattr(torch, name): (simd, name) for name in ("sqrt", "exp", "log", "absolute")},
    **{getattr(torch, name): (weight_view, name) for name in COMPOSITE_NAMES},
    torch.abs: (simd, "absolute"),
}
