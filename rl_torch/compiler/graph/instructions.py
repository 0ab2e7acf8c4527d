"""What a program is made of."""

import enum
from typing import Any, NamedTuple

import numpy as np


class Op(enum.IntEnum):
    """Operands a, b and c give out, as `rows` rows. `kind` picks a variant."""

    LINEAR = enum.auto()  # out[m] = b[m, n]·a[n] + c[m]; `table` may be the address of b transposed
    NORM = enum.auto()  # out[n] = a standardised, with eps = x; c keeps 1 / deviation
    LEAKY = enum.auto()  # out[n] = a where positive, else x·a
    UNARY = enum.auto()  # out[n] = f(a), with settings x and y
    BINARY = enum.auto()  # out[n] = a ∘ b
    GATHER = enum.auto()  # out[n] = a[table]
    SUM = enum.auto()  # out = Σ a[n]
    MAX = enum.auto()  # out = max a[n]
    LOOKUP = enum.auto()  # out[m] = row a of the n rows of b, whose strides are in the table
    COUNT = enum.auto()  # out[m] = how often each number occurs in a[n]
    GRID = enum.auto()  # out = the active features of a, in table of grids number `kind`
    MONOMIALS = enum.auto()  # out[m] = Π a[n] ^ table[m, n]


class Weights(enum.IntEnum):
    """How LINEAR propagates the gradient of b."""

    SHARED = enum.auto()  # adds it to those of b's other uses
    SOLE = enum.auto()  # writes it
    FACTORED = enum.auto()  # not at all: it is the outer product of out's gradient and a


class Binary(enum.IntEnum):
    ADD, SUB, MUL, DIV = range(4)


class Unary(enum.IntEnum):
    TANH, SIGMOID, EXP, LOG, SIN, COS, ERF, ABS, TRUNC = range(9)
    POW = 9  # to the power x
    ELU = 10  # with alpha = x
    SOFTPLUS = 11  # with beta = x and threshold = y
    CLAMP = 12  # to [x, y]; the gradient is 0 at the bounds


OPERANDS = ("out", "a", "b", "c")
# An operand and its gradient (d_) are addresses, 0 where there is none.
ADDRESSES = (*OPERANDS, *(f"d_{name}" for name in OPERANDS))
INSTRUCTION = np.dtype(
    [(name, "i8") for name in ("op", "kind", "rows", "n", "m", "table", *ADDRESSES)]
    + [("x", "f8"), ("y", "f8")]
)
# A parameter's gradient is the outer product left[rows] × right[columns], and a plain one has a single row.
PARAMETER = np.dtype(
    [(name, "i8") for name in ("w", "z", "correction", "first_z", "z_stride", "first", "second", "step")]
    + [(name, "i8") for name in ("size", "rows", "columns", "left", "right", "right_per_slot")]
    + [(name, "f8") for name in ("lr", "sign", "momentum", "beta2", "eps", "weight_decay")]
    + [(name, "i8") for name in ("is_stepped", "nesterov", "decoupled")]
)


class Assembly(NamedTuple):
    code: Any  # an INSTRUCTION for each slot and position
    tables: Any
    slots: Any  # sets of activations, each beginning with the input
    gradients: Any  # one set, which the slots share
    parameters: Any  # a PARAMETER for each trainable one
    output: int  # the offset of the output in a slot
    output_gradient: int  # and in the gradients
    grids: list[Any]
    tensors: list[Any]  # which own the memory that the instructions point into
