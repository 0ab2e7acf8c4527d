"""Lowers torch operations to instructions. Each public method has the name of its operation."""

import math
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rl_torch.compiler.graph.assembler import Assembler, Value
from rl_torch.compiler.graph.instructions import Binary, Op, Unary
from rl_torch.features.grid import GridFeatures

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
type Pair = tuple[int, int]
type Dims = int | Sequence[int] | None


class UnsupportedOpError(Exception):
    """This use of an operation has no instruction."""


class Lowering:
    """Arguments are named as torch names them, since users may pass them by keyword."""

    def __init__(self, assembler: Assembler) -> None:
        self._asm, self._as_value = assembler, assembler.as_value

    def _emit_unary(self, kind: Unary, input: Value, x: float = 0.0, y: float = 0.0) -> Value:
        if isinstance(x, Value) or isinstance(y, Value):
            raise UnsupportedOpError("with a tensor as its setting")
        settings: dict[str, Any] = {"kind": kind, "n": input.size, "x": float(x), "y": float(y)}
        return self._asm.emit(Op.UNARY, input.shape, {"a": input}, kind != Unary.TRUNC, **settings)

    def _emit_binary(self, kind: Binary, input: Any, other: Any) -> Value:
        left, right = self._as_value(input), self._as_value(other)
        a, b = torch.broadcast_tensors(left.positions, right.positions)
        operands = {"a": left.reindex(a), "b": right.reindex(b)}
        return self._asm.emit(Op.BINARY, a.shape, operands, kind=kind, n=a.numel())

    def _emit_reduction(self, op: Op, input: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        rank = len(input.shape)
        dims = sorted(d % rank for d in ([dim] if isinstance(dim, int) else dim or range(rank)) if rank)
        kept = [d for d in range(rank) if d not in dims]
        shape = [1 if d in dims else size for d, size in enumerate(input.shape) if keepdim or d in kept]
        rows, permuted = math.prod(shape), input.reindex(input.positions.permute([*kept, *dims]))
        return self._asm.emit(op, shape, {"a": permuted}, rows=rows, n=input.size // rows)

    def _emit_join(self, join: Callable[..., Tensor], tensors: Sequence[Any], dim: int = 0) -> Value:
        values = list(map(self._as_value, tensors))
        sizes = [value.size for value in values]
        joined, part_positions = self._asm.allocate([sum(sizes)]), []
        for value, positions in zip(values, joined.positions.split(sizes), strict=True):
            if len(positions):
                self._asm.gather(value, joined.reindex(positions))
            part_positions.append(positions.view(value.shape))
        return joined.reindex(join(part_positions, dim))

    def _check_indexable(self, size: int) -> None:
        if size * torch.finfo(self._asm.dtype).eps > 2:
            raise UnsupportedOpError(f"over {size:,} entries in {self._asm.dtype}")

    # Arithmetic

    def add(self, input: Any, other: Any, alpha: float = 1) -> Value:
        return self._emit_binary(Binary.ADD, input, other if alpha == 1 else self.mul(other, alpha))

    def sub(self, input: Any, other: Any, alpha: float = 1) -> Value:
        return self._emit_binary(Binary.SUB, input, other if alpha == 1 else self.mul(other, alpha))

    def square(self, input: Value) -> Value:
        return self.mul(input, input)

    def reciprocal(self, input: Value) -> Value:
        return self.div(1.0, input)

    def pow(self, input: Any, exponent: Any) -> Value:
        if not isinstance(input, Value) or not isinstance(exponent, int | float):
            raise UnsupportedOpError("with a tensor as the exponent")
        return self.square(input) if exponent == 2 else self._emit_unary(Unary.POW, input, exponent)

    def clamp(self, input: Value, min: Any = None, max: Any = None) -> Value:
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        return self._emit_unary(Unary.CLAMP, input, low, high)

    def clamp_max(self, input: Value, max: float) -> Value:
        return self.clamp(input, None, max)

    def maximum(self, input: Any, other: Any) -> Value:
        def stack_broadcast(parts: list[Tensor], dim: int) -> Tensor:
            return torch.stack(torch.broadcast_tensors(*parts), dim)

        return self.amax(self._emit_join(stack_broadcast, [input, other], -1), -1)

    def minimum(self, input: Any, other: Any) -> Value:
        return self.neg(self.maximum(self.neg(input), self.neg(other)))

    def detach(self, input: Value) -> Value:
        return self._asm.emit(Op.LEAKY, input.shape, {"a": input}, differentiable=False, n=input.size, x=1.0)

    mul = multiply = partialmethod(_emit_binary, Binary.MUL)
    div = divide = truediv = true_divide = partialmethod(_emit_binary, Binary.DIV)
    neg = partialmethod(_emit_binary, Binary.MUL, other=-1.0)
    subtract, clip, clamp_min = sub, clamp, clamp
    exp, log = partialmethod(_emit_unary, Unary.EXP), partialmethod(_emit_unary, Unary.LOG)
    sin, cos = partialmethod(_emit_unary, Unary.SIN), partialmethod(_emit_unary, Unary.COS)
    erf, abs = partialmethod(_emit_unary, Unary.ERF), partialmethod(_emit_unary, Unary.ABS)
    trunc = partialmethod(_emit_unary, Unary.TRUNC)
    sqrt, rsqrt = partialmethod(pow, exponent=0.5), partialmethod(pow, exponent=-0.5)

    # Activations

    def leaky_relu(self, input: Value, negative_slope: float = 0.01) -> Value:
        return self._asm.emit(Op.LEAKY, input.shape, {"a": input}, n=input.size, x=negative_slope)

    def hardtanh(self, input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
        return self.clamp(input, min_val, max_val)

    def elu(self, input: Value, alpha: float = 1.0) -> Value:
        return self._emit_unary(Unary.ELU, input, alpha)

    def selu(self, input: Value) -> Value:
        return self.mul(self.elu(input, SELU_ALPHA), SELU_SCALE)

    def softplus(self, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
        return self._emit_unary(Unary.SOFTPLUS, input, beta, threshold)

    def silu(self, input: Value) -> Value:
        return self.mul(input, self.sigmoid(input))

    def mish(self, input: Value) -> Value:
        return self.mul(input, self.tanh(self.softplus(input)))

    def gelu(self, input: Value, approximate: str = "none") -> Value:
        if approximate == "tanh":
            cubic = self.add(input, self.mul(input, self.square(input)), alpha=0.044715)
            gate = self.tanh(self.mul(cubic, math.sqrt(2 / math.pi)))
        else:
            gate = self.erf(self.mul(input, math.sqrt(0.5)))
        return self.mul(self.mul(input, 0.5), self.add(gate, 1.0))

    def glu(self, input: Value, dim: int = -1) -> Value:
        value, gate = map(input.reindex, input.positions.chunk(2, dim))
        return self.mul(value, self.sigmoid(gate))

    def softmax(self, input: Value, dim: int, _stacklevel: int = 0, dtype: None = None) -> Value:
        weights = self.exp(self.sub(input, self.detach(self.amax(input, dim, True))))
        return self.div(weights, self.sum(weights, dim, True))

    def dropout(self, input: Value, p: float = 0.5, training: bool = True) -> Value:
        if training and p > 0:
            raise UnsupportedOpError("in training mode, which draws random numbers")
        return input

    tanh, sigmoid = partialmethod(_emit_unary, Unary.TANH), partialmethod(_emit_unary, Unary.SIGMOID)
    relu, relu6 = partialmethod(leaky_relu, negative_slope=0.0), partialmethod(clamp, min=0.0, max=6.0)

    # Reductions

    sum, amax = partialmethod(_emit_reduction, Op.SUM), partialmethod(_emit_reduction, Op.MAX)

    def mean(self, input: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        sums = self.sum(input, dim, keepdim)
        return self.mul(sums, sums.size / input.size)

    def amin(self, input: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return self.neg(self.amax(self.neg(input), dim, keepdim))

    # Concatenation

    cat = concat = concatenate = partialmethod(_emit_join, torch.cat)
    stack = partialmethod(_emit_join, torch.stack)

    def pad(self, input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
        if mode != "constant":
            return input.reindex(F.pad(input.positions.double(), pad, mode).long())
        parts, fill_index = [input, [value or 0.0]], input.size
        return self._emit_join(lambda positions, _: F.pad(positions[0], pad, value=fill_index), parts)

    # Layers

    def linear(self, input: Any, weight: Any, bias: Any = None) -> Value:
        input, weight = self._as_value(input), self._as_value(weight)
        m, n = weight.size // weight.shape[-1], weight.shape[-1]
        bias = self._as_value(torch.zeros(m) if bias is None else bias)
        operands = {"a": input, "b": weight, "c": bias.reindex(bias.positions.reshape(-1).expand(m))}
        shape = (*input.shape[:-1], *weight.shape[:-1])
        return self._asm.emit(Op.LINEAR, shape, operands, rows=input.size // n, n=n, m=m)

    def matmul(self, input: Any, other: Any) -> Value:
        other = self._as_value(other)
        if len(other.shape) > 2:
            raise UnsupportedOpError("with a batch of matrices on the right")
        return self.linear(input, other.reindex(other.positions.t()))

    mm = matmul

    def conv2d(
        self,
        input: Value,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Value:
        """A linear layer over each patch of the image."""
        weight = self._as_value(weight)
        if groups != 1 or len(input.shape) != 4:
            raise UnsupportedOpError("with groups, or without a batch axis")
        kernel, stride, dilation = weight.shape[2:], _as_pair(stride), _as_pair(dilation)
        extents = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
        if padding == "same":
            margins = [side for r in extents[::-1] for side in (r // 2, r - r // 2)]
        else:
            margins = [p for p in _as_pair(0 if padding == "valid" else padding)[::-1] for _ in range(2)]
        image = self.pad(input, margins) if any(margins) else input
        patches = F.unfold(image.positions.double(), kernel, dilation, 0, stride).long().transpose(1, 2)
        out = self.linear(image.reindex(patches), weight.reindex(weight.positions.flatten(1)), bias)
        height = (image.shape[2] - extents[0] - 1) // stride[0] + 1
        return out.reindex(out.positions.transpose(1, 2).unflatten(2, (height, -1)))

    def layer_norm(
        self, input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Value:
        rows = input.size // (n := math.prod(normalized_shape))
        operands = {"a": input, "c": self._asm.allocate([rows])}
        out = self._asm.emit(Op.NORM, input.shape, operands, rows=rows, n=n, x=eps)
        out = out if weight is None else self.mul(out, weight)
        return out if bias is None else self.add(out, bias)

    def embedding(
        self,
        input: Any,
        weight: Any,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Value:
        if max_norm is not None or scale_grad_by_freq:
            raise UnsupportedOpError("with max_norm or scale_grad_by_freq")
        weight = self._asm.contiguous(self._as_value(weight))
        n, m = weight.shape
        padding = -1 if padding_idx is None else padding_idx % n
        return self._emit_lookup(self._as_value(input), weight, (n, m), (m, 1), padding)

    def _emit_lookup(self, rows: Value, table: Value, shape: Pair, strides: Pair, padding: int = -1) -> Value:
        n, m = shape
        self._check_indexable(n)
        settings: dict[str, Any] = {"rows": rows.size, "n": n, "m": m, "x": padding}
        settings["table"] = self._asm.add_table(torch.tensor(strides))
        return self._asm.emit(Op.LOOKUP, (*rows.shape, m), {"a": rows, "b": table}, **settings)

    def one_hot(self, tensor: Value, num_classes: int) -> Value:
        return self.count_indices(tensor.reindex(tensor.positions[..., None]), num_classes)

    # Built-in features and heads

    def find_active_indices(self, features: GridFeatures, obs: Value) -> Value:
        self._check_indexable(features.n_features)
        n, m = features.grids.n_inputs, len(features.grids.first)
        inputs = obs.reindex(features.grids.as_vectors(obs.positions))
        self._asm.grids.append((features.grids, list(range(n)), 0))
        settings = {"kind": len(self._asm.grids) - 1, "rows": inputs.size // n, "n": n, "m": m}
        return self._asm.emit(Op.GRID, (*inputs.shape[:-1], m), {"a": inputs}, False, **settings)

    def count_indices(self, indices: Value, size: int) -> Value:
        self._check_indexable(size)
        (*batch, n), operands = indices.shape, {"a": indices}
        return self._asm.emit(Op.COUNT, (*batch, size), operands, False, rows=math.prod(batch), n=n, m=size)

    def sum_columns(self, weight: Value, columns: Value) -> Value:
        m, n = weight.shape
        return self.sum(self._emit_lookup(columns, weight, (n, m), (1, n)), -2)

    def compute_monomials(self, inputs: Value, exponents: Tensor) -> Value:
        (m, n), batch = exponents.shape, inputs.shape[:-1]
        rows, table = math.prod(batch), self._asm.add_table(exponents)
        return self._asm.emit(Op.MONOMIALS, (*batch, m), {"a": inputs}, rows=rows, n=n, m=m, table=table)


def _as_pair(setting: Any) -> list[int]:
    return [setting] * 2 if isinstance(setting, int) else list(setting) * (2 // len(setting))
