"""Raw pointers and explicit SIMD for kernels.

LLVM's own vectorizer needs long loops to pay off, and a small network has none. A `SimdVector` has SIMD_WIDTH
elements, which LLVM maps to whatever registers the machine has. A loop `for i in range(0, n, SIMD_WIDTH)`
needs no remainder, since `load` and `store` stop at n.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.types import int64

from rl_torch.compiler.intrinsics import I64, define_intrinsic
from rl_torch.core.compat import numba as compat

SIMD_WIDTH = 16
I32 = ir.IntType(32)
Pointer = Any


class SimdVector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, SIMD_WIDTH))


def _create_indices(numbers: Any) -> Any:
    return ir.Constant(ir.VectorType(I32, len(numbers)), list(numbers))


def _emit_splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, SIMD_WIDTH), None), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, _create_indices([0] * SIMD_WIDTH))


def _emit_tail_mask(builder: Any, count: Any) -> Any:
    indices = _create_indices(range(SIMD_WIDTH))
    return builder.icmp_signed("<", indices, _emit_splat(builder, builder.trunc(count, I32)))


def emit_vectors(context: Any, builder: Any, values: Any, value_types: Any, dtype: Any) -> list[Any]:
    """Each of `values` as a vector. A number is converted to `dtype`, so float32 stays float32."""
    return [
        value if isinstance(t, SimdVector) else _emit_splat(builder, context.cast(builder, value, t, dtype))
        for value, t in zip(values, value_types, strict=True)
    ]


def _call_llvm(builder: Any, name: str, dtype: Any, result: Any, args: Any, suffix: str = "") -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{SIMD_WIDTH}f{dtype.bitwidth}{suffix}"
    return builder.call(compat.declare_function(builder.module, signature, name), args)


@define_intrinsic(lambda address, reference: types.CPointer(reference.dtype)(int64, reference))
def cast_pointer(context: Any, builder: Any, signature: Any, address: Any, reference: Any) -> Any:
    """`address`, as a pointer to the element type of `reference`."""
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


@define_intrinsic(lambda start, count: types.CPointer(start.dtype)(start, int64))
def offset_pointer(context: Any, builder: Any, signature: Any, start: Any, count: Any) -> Any:
    """A pointer `count` elements into an array, or past another pointer."""
    if isinstance(signature.args[0], types.Array):
        start = compat.get_array_data(context, builder, signature.args[0], start)
    return builder.gep(start, [count])


@define_intrinsic(lambda target, source, count: types.none(target, source, int64))
def copy_bytes(context: Any, builder: Any, signature: Any, target: Any, source: Any, count: Any) -> Any:
    compat.emit_memory_move(builder, target, source, count, 1)
    return context.get_dummy_value()


def _emit_access(builder: Any, vector_type: Any, start: Any, i: Any, n: Any) -> tuple[Any, Any, Any]:
    """The pointer to start[i], the count n − i, and the branches for a full vector and for the tail."""
    pointer, count = builder.bitcast(builder.gep(start, [i]), vector_type.as_pointer()), builder.sub(n, i)
    return pointer, count, builder.if_else(builder.icmp_signed(">=", count, I64(SIMD_WIDTH)), likely=True)


@define_intrinsic(lambda start, i, n: SimdVector(start.dtype)(start, int64, int64))
def load(context: Any, builder: Any, signature: Any, start: Any, i: Any, n: Any) -> Any:
    """start[i : i + SIMD_WIDTH], with zeros from n on."""
    dtype, zeros = signature.return_type.dtype, context.get_value_type(signature.return_type)(None)
    pointer, count, branches = _emit_access(builder, zeros.type, start, i, n)
    result = compat.allocate_variable(builder, zeros)
    with branches as (full, tail):
        with full:
            builder.store(builder.load(pointer, align=1), result)
        with tail:
            operands = [pointer, I32(1), _emit_tail_mask(builder, count), zeros]
            builder.store(_call_llvm(builder, "masked.load", dtype, zeros.type, operands, ".p0"), result)
    return builder.load(result)


@define_intrinsic(lambda start, i, n, value: types.none(start, int64, int64, value))
def store(context: Any, builder: Any, signature: Any, start: Any, i: Any, n: Any, value: Any) -> Any:
    """start[i : min(i + SIMD_WIDTH, n)] = value, which may be one number."""
    dtype = signature.args[0].dtype
    [vector] = emit_vectors(context, builder, [value], signature.args[3:], dtype)
    pointer, count, branches = _emit_access(builder, vector.type, start, i, n)
    with branches as (full, tail):
        with full:
            builder.store(vector, pointer, align=1)
        with tail:
            operands = [vector, pointer, I32(1), _emit_tail_mask(builder, count)]
            _call_llvm(builder, "masked.store", dtype, ir.VoidType(), operands, ".p0")
    return context.get_dummy_value()


@define_intrinsic(lambda number, reference: SimdVector(reference.dtype)(number, reference))
def broadcast(context: Any, builder: Any, signature: Any, number: Any, reference: Any) -> Any:
    """`number` in every element, in the element type of `reference`."""
    return emit_vectors(context, builder, [number], signature.args[:1], signature.return_type.dtype)[0]


@define_intrinsic(lambda number, reference: number(number, reference))
def round_to_dtype(context: Any, builder: Any, signature: Any, number: Any, reference: Any) -> Any:
    """`number`, rounded to the element type of `reference`."""
    number_type, dtype = signature.return_type, signature.args[1].dtype
    return context.cast(builder, context.cast(builder, number, number_type, dtype), dtype, number_type)


@define_intrinsic(lambda vector, i, n: vector(vector, int64, int64))
def mask_tail(context: Any, builder: Any, signature: Any, vector: Any, i: Any, n: Any) -> Any:
    """`vector`, with zeros in the elements that `load(_, i, n)` would not fill."""
    return builder.select(_emit_tail_mask(builder, builder.sub(n, i)), vector, vector.type(None))


@define_intrinsic(lambda vector: vector.dtype(vector))
def reduce_sum(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    while half := vector.type.count // 2:
        halves = [_create_indices(range(start, start + half)) for start in (0, half)]
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, indices) for indices in halves))
    return builder.extract_element(vector, I32(0))


@define_intrinsic(lambda first, second, span: first(first, second, span), prefer_literal=True)
def add_pairs(context: Any, builder: Any, signature: Any, first: Any, second: Any, span: Any) -> Any:
    """The sums of elements `span` apart: `span` of `first`'s, then as many of `second`'s, and so on."""
    span = signature.args[2].literal_value
    own = [i + SIMD_WIDTH * bool(i & span) for i in range(SIMD_WIDTH)]
    partners = [i ^ span for i in own]
    return builder.fadd(*(builder.shuffle_vector(first, second, _create_indices(k)) for k in (own, partners)))


def _define_unary(llvm_name: str) -> Any:
    @define_intrinsic(lambda vector: vector(vector))
    def compute(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
        return _call_llvm(builder, llvm_name, signature.return_type.dtype, vector.type, [vector])

    return compute


sqrt, absolute, floor, exp, log = map(_define_unary, ("sqrt", "fabs", "floor", "exp", "log"))


@define_intrinsic(lambda start, i, vector: types.none(start, int64, vector))
def store_integers(context: Any, builder: Any, signature: Any, start: Any, i: Any, vector: Any) -> Any:
    """start[i : i + SIMD_WIDTH] = vector, as int64. The caller allocates space for a whole vector."""
    integers = builder.fptosi(vector, ir.VectorType(I64, SIMD_WIDTH))
    builder.store(integers, builder.bitcast(builder.gep(start, [i]), integers.type.as_pointer()), align=1)
    return context.get_dummy_value()


def _find_vector_type(*operand_types: Any) -> Any:
    return next((t for t in operand_types if isinstance(t, SimdVector)), None)


@define_intrinsic(lambda *operands: _find_vector_type(*operands)(*operands))
def select_above(context: Any, builder: Any, signature: Any, a: Any, b: Any, x: Any, y: Any) -> Any:
    """x in the elements where a > b, and y in the rest."""
    a, b, x, y = emit_vectors(context, builder, (a, b, x, y), signature.args, signature.return_type.dtype)
    return builder.select(builder.fcmp_ordered(">", a, b), x, y)


def define_operator(function: Callable[..., Any], instruction: str) -> None:
    """`instruction` is LLVM's, or a comparison, whose result is 1 or 0."""
    type_callable(function)(lambda context: lambda left, right: _find_vector_type(left, right))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = emit_vectors(context, builder, args, signature.args, signature.return_type.dtype)
        if instruction.isalpha():
            return getattr(builder, instruction)(left, right, flags=("contract",))
        return builder.uitofp(builder.fcmp_ordered(instruction, left, right), left.type)

    for operands in ((SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector)):
        lower_builtin(function, *operands)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    define_operator(getattr(operator, _name), _instruction)
    define_operator(getattr(operator, f"i{_name}"), _instruction)
