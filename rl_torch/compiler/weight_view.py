"""What a per-weight rule works on in compiled code: SIMD_WIDTH weights at a time, and functions of them."""

import operator
from typing import Any, NamedTuple

from numba import types
from numba.extending import overload, overload_method

from rl_torch.compiler import simd
from rl_torch.compiler.intrinsics import define_intrinsic
from rl_torch.compiler.simd import Pointer, SimdVector, absolute, cast_pointer, exp, log, select_above, sqrt

TINY = 1e-30  # smaller running averages become 0: denormal numbers are slow, and never decay to 0


class WeightView(NamedTuple):
    """The specializer turns `p.w`, `p.z` and each buffer into `load_weights` or `store_weights`."""

    addresses: Pointer  # of those arrays
    start: int
    end: int
    g: Any
    lr: float


def create_weight_view(names: Any, addresses: Pointer, start: int, end: int, g: Any, lr: float) -> WeightView:
    """`names` is a constant that names each of `addresses` for the specializer."""
    return WeightView(addresses, start, end, g, lr)


def flush_to_zero(vector: Any) -> Any:
    return select_above(TINY, absolute(vector), 0.0, vector)


def load_weights(p: WeightView, index: int) -> Any:
    return simd.load(cast_pointer(p.addresses[index], p.g), p.start, p.end)


def store_weights(p: WeightView, index: int, value: Any) -> None:
    vector, target = simd.broadcast(value, p.g), cast_pointer(p.addresses[index], p.g)
    simd.store(target, p.start, p.end, flush_to_zero(vector) if index else vector)


@define_intrinsic(lambda t, zero: (t if isinstance(t, types.BaseTuple) else types.UniTuple(zero, 2))(t, zero))
def pad_to_pair(context: Any, builder: Any, signature: Any, result: Any, zero: Any) -> Any:
    """The two terms to sum, from the `result` of a rule that returns none, one or both."""
    (result_type, vector_type), first = signature.args, zero
    if isinstance(result_type, types.BaseTuple):
        return result
    if result_type != types.none:
        [first] = simd.emit_vectors(context, builder, [result], [result_type], vector_type.dtype)
    return context.make_tuple(builder, signature.return_type, [first, zero])


# The compiled forms of torch's elementwise functions


def maximum(first: Any, second: Any) -> Any:
    return select_above(first, second, first, second)


def minimum(first: Any, second: Any) -> Any:
    return select_above(first, second, second, first)


def clamp(value: Any, min: Any = -1e309, max: Any = 1e309) -> Any:
    return minimum(maximum(value, min), max)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return select_above(condition, 0.0, if_true, if_false)


def sign(value: Any) -> Any:
    return (value > 0.0) - (value < 0.0)


def square(value: Any) -> Any:
    return value * value


def _define_method(name: str, function: Any) -> None:
    overload_method(SimdVector, name)(lambda value: lambda value: function(value))


for _name, _function in {"sqrt": sqrt, "exp": exp, "log": log, "abs": absolute}.items():
    _define_method(_name, _function)
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    simd.define_operator(getattr(operator, _name), _sign)


@overload(abs)
def _compute_absolute(value):  # type: ignore[no-untyped-def]
    return (lambda value: absolute(value)) if isinstance(value, SimdVector) else None


@overload(operator.neg)
def _negate(value):  # type: ignore[no-untyped-def]
    return (lambda value: -1.0 * value) if isinstance(value, SimdVector) else None


@overload(operator.pow)
def _compute_power(value, exponent):  # type: ignore[no-untyped-def]
    def compute(value, exponent):  # type: ignore[no-untyped-def]
        if exponent == 0.5:
            return sqrt(value)
        magnitude = value * value if exponent == 2 else exp(exponent * log(absolute(value)))
        return magnitude if exponent % 2 == 0 else select_above(0.0, value, -magnitude, magnitude)

    return compute if isinstance(value, SimdVector) else None
