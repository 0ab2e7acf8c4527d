"""The forward and backward kernels of each instruction. `dtype` is any array of the program's dtype."""

import math
from typing import Any

import numpy as np

from rl_torch.compiler import simd
from rl_torch.compiler.graph.instructions import Binary, Unary, Weights
from rl_torch.compiler.simd import SIMD_WIDTH, Pointer, broadcast, cast_pointer, load, offset_pointer, store

Instruction = Any


def get_row(address: int, dtype: Any, offset: int) -> Pointer:
    return offset_pointer(cast_pointer(address, dtype), offset)


def multiply_four_rows(w: Pointer, x: Pointer, n: int, is_short: bool) -> Any:
    """Rows 0, 4, 8 and 12 of w times x, each summed as far as four elements. Short rows need no loop."""
    # The ragged end goes first, so that the loop has no branch and keeps its sums in registers.
    end = 0 if is_short else (n - 1) & -SIMD_WIDTH
    inputs = load(x, end, n)
    first, second = load(w, end, n) * inputs, load(offset_pointer(w, 4 * n), end, n) * inputs
    third = load(offset_pointer(w, 8 * n), end, n) * inputs
    fourth = load(offset_pointer(w, 12 * n), end, n) * inputs
    for i in range(0, end, SIMD_WIDTH):
        inputs = load(offset_pointer(x, i), 0, SIMD_WIDTH)
        first += load(offset_pointer(w, i), 0, SIMD_WIDTH) * inputs
        second += load(offset_pointer(w, 4 * n + i), 0, SIMD_WIDTH) * inputs
        third += load(offset_pointer(w, 8 * n + i), 0, SIMD_WIDTH) * inputs
        fourth += load(offset_pointer(w, 12 * n + i), 0, SIMD_WIDTH) * inputs
    return simd.add_pairs(simd.add_pairs(first, third, 8), simd.add_pairs(second, fourth, 8), 4)


def multiply_rows(w: Pointer, x: Pointer, n: int, is_short: bool) -> Any:
    """SIMD_WIDTH rows of w times x."""
    first = multiply_four_rows(w, x, n, is_short)
    second = multiply_four_rows(offset_pointer(w, n), x, n, is_short)
    third = multiply_four_rows(offset_pointer(w, 2 * n), x, n, is_short)
    fourth = multiply_four_rows(offset_pointer(w, 3 * n), x, n, is_short)
    return simd.add_pairs(simd.add_pairs(first, third, 2), simd.add_pairs(second, fourth, 2), 1)


def compute_linear(op: Instruction, dtype: Any, first: int) -> None:
    """The SIMD_WIDTH outputs from `first` on."""
    n, m, w, bias = op.n, op.m, cast_pointer(op.b, dtype), cast_pointer(op.c, dtype)
    for row in range(op.rows):
        x, y = get_row(op.a, dtype, row * n), get_row(op.out, dtype, row * m)
        if first + SIMD_WIDTH <= m:
            rows = offset_pointer(w, first * n)
            sums = multiply_rows(rows, x, n, True) if n <= SIMD_WIDTH else multiply_rows(rows, x, n, False)
            store(y, first, m, sums + load(bias, first, m))
        else:
            for o in range(first, m):
                sums = broadcast(0.0, dtype)
                for i in range(0, n, SIMD_WIDTH):
                    sums += load(offset_pointer(w, o * n), i, n) * load(x, i, n)
                y[o] = simd.reduce_sum(sums) + bias[o]


def transpose_weights(op: Instruction, dtype: Any) -> None:
    """Copies b to `op.table`, as the n columns of each block of SIMD_WIDTH rows."""
    n, w = op.n, cast_pointer(op.b, dtype)
    for o in range(op.m):
        column = get_row(op.table, dtype, (o & -SIMD_WIDTH) * n + o % SIMD_WIDTH)
        for i in range(n):
            column[i * SIMD_WIDTH] = w[o * n + i]


def multiply_column(x: Pointer, columns: Pointer, i: int) -> Any:
    return x[i] * load(offset_pointer(columns, i * SIMD_WIDTH), 0, SIMD_WIDTH)


def compute_transposed_linear(op: Instruction, dtype: Any, first: int) -> None:
    """`compute_linear` from the transposed copy, which needs no sums across a vector."""
    n, m, columns = op.n, op.m, get_row(op.table, dtype, first * op.n)
    for row in range(op.rows):
        x, sums = get_row(op.a, dtype, row * n), load(cast_pointer(op.c, dtype), first, m)
        second = third = fourth = broadcast(0.0, dtype)
        for i in range(0, n - 3, 4):
            sums += multiply_column(x, columns, i)
            second += multiply_column(x, columns, i + 1)
            third += multiply_column(x, columns, i + 2)
            fourth += multiply_column(x, columns, i + 3)
        for i in range(n & -4, n):
            sums += multiply_column(x, columns, i)
        store(get_row(op.out, dtype, row * m), first, m, (sums + second) + (third + fourth))


def add_scaled_row(target: Pointer, scale: float, source: Pointer, n: int) -> None:
    for i in range(0, n, SIMD_WIDTH):
        store(target, i, n, load(target, i, n) + scale * load(source, i, n))


def combine_four_rows(dy: Pointer, w: Pointer, o: int, i: int, n: int) -> Any:
    """The elements from i of dy[o : o + 4]·w[o : o + 4]."""
    rows = offset_pointer(w, o * n)
    upper = dy[o] * load(rows, i, n) + dy[o + 1] * load(offset_pointer(rows, n), i, n)
    third, fourth = offset_pointer(rows, 2 * n), offset_pointer(rows, 3 * n)
    return upper + (dy[o + 2] * load(third, i, n) + dy[o + 3] * load(fourth, i, n))


def add_rows(dx: Pointer, dy: Pointer, w: Pointer, m: int, n: int) -> None:
    """dx += dy·w, eight rows at a time."""
    for o in range(0, m - 7, 8):
        for i in range(0, n, SIMD_WIDTH):
            change = combine_four_rows(dy, w, o, i, n) + combine_four_rows(dy, w, o + 4, i, n)
            store(dx, i, n, load(dx, i, n) + change)
    for o in range(m - m % 8, m):
        add_scaled_row(dx, dy[o], offset_pointer(w, o * n), n)


def differentiate_linear(op: Instruction, dtype: Any) -> None:
    n, m, dw = op.n, op.m, cast_pointer(op.d_b, dtype)
    for row in range(op.rows):
        x, dy = get_row(op.a, dtype, row * n), get_row(op.d_out, dtype, row * m)
        if op.d_a:
            add_rows(get_row(op.d_a, dtype, row * n), dy, cast_pointer(op.b, dtype), m, n)
        if op.d_c:
            add_scaled_row(cast_pointer(op.d_c, dtype), 1.0, dy, m)
        if op.d_b and op.kind == Weights.SOLE:  # a short row; loading it would wait on its neighbour's store
            inputs = load(x, 0, n)
            for o in range(m):  # whole vectors where they fit, as the next row overwrites the excess
                store(dw, o * n, m * n, dy[o] * inputs)
        elif op.d_b:
            for o in range(m):
                add_scaled_row(offset_pointer(dw, o * n), dy[o], x, n)


def compute_norm(op: Instruction, dtype: Any) -> None:
    n, inverse_n = op.n, broadcast(1 / op.n, dtype)
    for row in range(op.rows):
        x, y = get_row(op.a, dtype, row * n), get_row(op.out, dtype, row * n)
        sums = squares = broadcast(0.0, dtype)
        for i in range(0, n, SIMD_WIDTH):
            sums += load(x, i, n)
        mean = simd.reduce_sum(sums) * inverse_n
        for i in range(0, n, SIMD_WIDTH):
            centred = simd.mask_tail(load(x, i, n) - mean, i, n)
            squares += centred * centred
        inverse = cast_pointer(op.c, dtype)
        inverse[row] = simd.reduce_sum(squares * inverse_n + op.x / SIMD_WIDTH)
        inverse[row] = np.float32(1) / math.sqrt(inverse[row])
        scale = inverse[row]
        for i in range(0, n, SIMD_WIDTH):
            store(y, i, n, (load(x, i, n) - mean) * scale)


def differentiate_norm(op: Instruction, dtype: Any) -> None:
    n, inverse_n = op.n, broadcast(1 / op.n, dtype)
    for row in range(op.rows):
        y, dy = get_row(op.out, dtype, row * n), get_row(op.d_out, dtype, row * n)
        dx, scale = (get_row(op.d_a, dtype, row * n), cast_pointer(op.c, dtype)[row])
        sums = products = broadcast(0.0, dtype)
        for i in range(0, n, SIMD_WIDTH):
            sums += load(dy, i, n)
            products += load(dy, i, n) * load(y, i, n)
        mean, slope = simd.reduce_sum(sums) * inverse_n, simd.reduce_sum(products) * inverse_n
        for i in range(0, n, SIMD_WIDTH):
            store(dx, i, n, load(dx, i, n) + scale * (load(dy, i, n) - mean - slope * load(y, i, n)))


def compute_leaky(op: Instruction, dtype: Any) -> None:
    n, x, y, slope = op.n, cast_pointer(op.a, dtype), cast_pointer(op.out, dtype), op.x
    for i in range(0, n, SIMD_WIDTH):
        inputs = load(x, i, n)
        store(y, i, n, simd.select_above(inputs, 0.0, inputs, slope * inputs))


def differentiate_leaky(op: Instruction, dtype: Any) -> None:
    n, x, slope = op.n, cast_pointer(op.a, dtype), op.x
    dx, dy = cast_pointer(op.d_a, dtype), cast_pointer(op.d_out, dtype)
    for i in range(0, n, SIMD_WIDTH):
        store(dx, i, n, load(dx, i, n) + load(dy, i, n) * simd.select_above(load(x, i, n), 0.0, 1.0, slope))


def apply_unary(kind: int, x: Any, first: float, second: float) -> float:
    if kind == Unary.TANH:
        return math.tanh(x)
    if kind == Unary.SIGMOID:
        return 1 / (1 + math.exp(-x))
    if kind == Unary.EXP:
        return math.exp(x)
    if kind == Unary.LOG:
        return math.log(x)
    if kind == Unary.SIN:
        return math.sin(x)
    if kind == Unary.COS:
        return math.cos(x)
    if kind == Unary.ERF:
        return math.erf(x)
    if kind == Unary.ABS:
        return abs(x)
    if kind == Unary.TRUNC:
        return np.trunc(x)
    if kind == Unary.POW:
        return x**first
    if kind == Unary.ELU:
        return x if x > 0 else first * math.expm1(x)
    if kind == Unary.SOFTPLUS:
        return x if first * x > second else math.log1p(math.exp(first * x)) / first
    return second if x > second or first > second else first if x < first else x


def get_derivative(kind: int, x: Any, y: Any, first: float, second: float) -> float:
    if kind == Unary.TANH:
        return 1 - y * y
    if kind == Unary.SIGMOID:
        return y * (1 - y)
    if kind == Unary.EXP:
        return y
    if kind == Unary.LOG:
        return 1 / x
    if kind == Unary.SIN:
        return math.cos(x)
    if kind == Unary.COS:
        return -math.sin(x)
    if kind == Unary.ERF:
        return 2 / math.sqrt(math.pi) * math.exp(-x * x)
    if kind == Unary.ABS:
        return np.sign(x)
    if kind == Unary.POW:
        return first * x ** (first - 1) if first != 0 else 0.0
    if kind == Unary.ELU:
        return 1.0 if x > 0 else y + first
    if kind == Unary.SOFTPLUS:
        return 1.0 if first * x > second else 1 / (1 + math.exp(-first * x))
    return 1.0 if kind == Unary.CLAMP and first < x < second else 0.0


def compute_unary(op: Instruction, dtype: Any) -> None:
    x, y, kind = cast_pointer(op.a, dtype), cast_pointer(op.out, dtype), op.kind
    for i in range(op.n):
        y[i] = apply_unary(kind, x[i], op.x, op.y)


def differentiate_unary(op: Instruction, dtype: Any) -> None:
    x, y = cast_pointer(op.a, dtype), cast_pointer(op.out, dtype)
    dx, dy = cast_pointer(op.d_a, dtype), cast_pointer(op.d_out, dtype)
    for i in range(op.n):
        dx[i] += dy[i] * get_derivative(op.kind, x[i], y[i], op.x, op.y)


def compute_binary(op: Instruction, dtype: Any) -> None:
    n, kind, y = op.n, op.kind, cast_pointer(op.out, dtype)
    for i in range(0, n, SIMD_WIDTH):
        a, b = (load(cast_pointer(op.a, dtype), i, n), load(cast_pointer(op.b, dtype), i, n))
        if kind == Binary.DIV:
            store(y, i, n, a / b)
        else:
            store(y, i, n, a * b if kind == Binary.MUL else a + b if kind == Binary.ADD else a - b)


def differentiate_binary(op: Instruction, dtype: Any) -> None:
    n, kind, da, db = (op.n, op.kind, cast_pointer(op.d_a, dtype), cast_pointer(op.d_b, dtype))
    for i in range(0, n, SIMD_WIDTH):
        by_a = by_b = dy = load(cast_pointer(op.d_out, dtype), i, n)
        a, b = (load(cast_pointer(op.a, dtype), i, n), load(cast_pointer(op.b, dtype), i, n))
        if kind == Binary.SUB:
            by_b = 0.0 - dy
        elif kind == Binary.MUL:
            by_a, by_b = dy * b, dy * a
        elif kind == Binary.DIV:
            by_a = dy / b
            by_b = 0.0 - by_a * load(cast_pointer(op.out, dtype), i, n)
        if op.d_a:
            store(da, i, n, load(da, i, n) + by_a)
        if op.d_b:
            store(db, i, n, load(db, i, n) + by_b)


def compute_gather(op: Instruction, dtype: Any, table: Pointer) -> None:
    x, y = cast_pointer(op.a, dtype), cast_pointer(op.out, dtype)
    for i in range(op.n):
        y[i] = x[table[i]]


def differentiate_gather(op: Instruction, dtype: Any, table: Pointer) -> None:
    dx, dy = cast_pointer(op.d_a, dtype), cast_pointer(op.d_out, dtype)
    for i in range(op.n):
        dx[table[i]] += dy[i]


def compute_row_sums(op: Instruction, dtype: Any) -> None:
    n = op.n
    for row in range(op.rows):
        x, result = get_row(op.a, dtype, row * n), 0.0
        for i in range(n):
            result += x[i]
        cast_pointer(op.out, dtype)[row] = result


def differentiate_row_sums(op: Instruction, dtype: Any) -> None:
    n = op.n
    for row in range(op.rows):
        dx, dy = (get_row(op.d_a, dtype, row * n), cast_pointer(op.d_out, dtype)[row])
        for i in range(0, n, SIMD_WIDTH):
            store(dx, i, n, load(dx, i, n) + dy)


def compute_row_maxima(op: Instruction, dtype: Any) -> None:
    for row in range(op.rows):
        x = get_row(op.a, dtype, row * op.n)
        largest = x[0]
        for i in range(op.n):
            largest = x[i] if x[i] > largest or x[i] != x[i] else largest
        cast_pointer(op.out, dtype)[row] = largest


def differentiate_row_maxima(op: Instruction, dtype: Any) -> None:
    """Ties share the gradient, as in torch.amax."""
    for row in range(op.rows):
        x, dx = get_row(op.a, dtype, row * op.n), get_row(op.d_a, dtype, row * op.n)
        largest, ties = cast_pointer(op.out, dtype)[row], 0
        for i in range(op.n):
            ties += x[i] == largest
        for i in range(op.n):
            dx[i] += (x[i] == largest) * cast_pointer(op.d_out, dtype)[row] / ties


def convert_index(number: Any, size: int) -> int:
    if not 0 <= number < size:
        raise IndexError("An index is out of range for its embedding or features.")
    return int(number)


def compute_lookup(op: Instruction, dtype: Any, strides: Pointer) -> None:
    for row in range(op.rows):
        w = get_row(op.b, dtype, convert_index(cast_pointer(op.a, dtype)[row], op.n) * strides[0])
        for j in range(op.m):
            cast_pointer(op.out, dtype)[row * op.m + j] = w[j * strides[1]]


def differentiate_lookup(op: Instruction, dtype: Any, strides: Pointer) -> None:
    dw, dy = cast_pointer(op.d_b, dtype), cast_pointer(op.d_out, dtype)
    for row in range(op.rows):
        index = convert_index(cast_pointer(op.a, dtype)[row], op.n)
        if index != op.x:  # the padding index
            for j in range(op.m):
                dw[index * strides[0] + j * strides[1]] += dy[row * op.m + j]


def compute_count(op: Instruction, dtype: Any) -> None:
    for row in range(op.rows):
        y = get_row(op.out, dtype, row * op.m)
        for j in range(0, op.m, SIMD_WIDTH):
            store(y, j, op.m, 0.0)
        for i in range(op.n):
            y[convert_index(cast_pointer(op.a, dtype)[row * op.n + i], op.m)] += 1


def compute_grid(op: Instruction, dtype: Any, grids: Any) -> None:
    for row in range(op.rows):
        inputs, active = get_row(op.a, dtype, row * op.n), get_row(op.out, dtype, row * op.m)
        first_block, end_block = grids.starts[op.kind], grids.starts[op.kind + 1]
        grids.find_active(first_block, end_block, inputs, offset_pointer(grids.scratch, 0))
        for k in range(op.m):
            active[k] = grids.scratch[k]


def compute_monomial(x: Pointer, exponents: Pointer, n: int, lowered: int) -> float:
    """Π x^exponents, with the exponent at position `lowered` one less."""
    product = 1.0
    for i in range(n):
        for _ in range(exponents[i] - (i == lowered)):
            product *= x[i]
    return product


def compute_monomials(op: Instruction, dtype: Any, exponents: Pointer) -> None:
    for row in range(op.rows):
        x, y = get_row(op.a, dtype, row * op.n), get_row(op.out, dtype, row * op.m)
        for j in range(op.m):
            y[j] = compute_monomial(x, offset_pointer(exponents, j * op.n), op.n, op.n)


def differentiate_monomials(op: Instruction, dtype: Any, exponents: Pointer) -> None:
    for row in range(op.rows):
        x, dx = get_row(op.a, dtype, row * op.n), get_row(op.d_a, dtype, row * op.n)
        for j in range(op.m):
            term, dy = offset_pointer(exponents, j * op.n), cast_pointer(op.d_out, dtype)[row * op.m + j]
            for i in range(op.n):
                dx[i] += dy * term[i] * compute_monomial(x, term, op.n, i)
