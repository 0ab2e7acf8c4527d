"""The kernels that sweep over every parameter. See `Ops` for what each computes."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from rl_torch.backends.kernels.layers import add_scaled_row
from rl_torch.compiler import simd
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.simd import SIMD_WIDTH, Pointer, broadcast, cast_pointer, load, offset_pointer, store
from rl_torch.compiler.weight_view import flush_to_zero
from rl_torch.core.structs import Flag, FloatArray, Integer, Real, Struct


class Parameters(Struct):
    """A table of addresses. The parameters stay where torch allocated them."""

    slot = Integer()  # of the latest gradient
    has_corrections = Flag()
    trace_size = Real()  # Σ lr·|z|, as `accumulate` left it
    is_size_known = Flag()

    def __init__(self, table: Any, trainable: list[Any], dtype_reference: Tensor, aliases: Aliases) -> None:
        """`trainable` has a (parameter, trace) for each row of `table`."""
        self.table, self.dtype_reference = table, dtype_reference.new_zeros(1).numpy()
        # torch aligns its memory to cache lines, and NumPy does not.
        self._corrections = [dtype_reference.new_zeros(parameter.numel()) for parameter, _ in trainable]
        self._aliases = aliases  # they own the memory at the table's addresses
        table["w"], table["z"] = ([aliases.get(pair[k]).data_ptr() for pair in trainable] for k in (0, 1))
        table["first_z"] = table["z"]
        table["z_stride"] = [z.stride(0) * z.itemsize if z.ndim > w.ndim else 0 for w, z in trainable]
        table["correction"] = [correction.data_ptr() for correction in self._corrections]

    def read_gradients(self) -> Iterator[Any]:
        """The latest gradient in slot 0, for Python to check."""
        dtype = self.dtype_reference.dtype

        def read_array(address: int, size: int) -> Any:
            return np.frombuffer(ctypes.string_at(int(address), int(size) * dtype.itemsize), dtype)

        for p in self.table:
            yield np.outer(read_array(p["left"], p["rows"]), read_array(p["right"], p["columns"])).ravel()

    def get_pointer(self, address: int, offset: int = 0) -> Pointer:
        return offset_pointer(cast_pointer(address, self.dtype_reference), offset)

    def get_factors(self, p: Any) -> tuple[Pointer, Pointer]:
        """Of the gradient of `p`, which is their outer product."""
        right = p.right + self.slot * p.right_per_slot
        return cast_pointer(p.left, self.dtype_reference), cast_pointer(right, self.dtype_reference)

    def accumulate(self, decay: float, weight: float) -> None:
        size = broadcast(0.0, self.dtype_reference)
        for p in self.table:
            (left, right), n = self.get_factors(p), p.columns
            z, sizes = self.get_pointer(p.z), broadcast(0.0, self.dtype_reference)
            for row in range(p.rows):
                scale = left[row] * broadcast(weight, z)
                for i in range(0, n, SIMD_WIDTH):
                    trace = decay * load(z, i, n) + scale * load(right, i, n)
                    store(z, i, n, flush_to_zero(trace))
                    sizes += simd.absolute(trace)
                z = offset_pointer(z, n)
            size += p.lr * sizes
        self.trace_size, self.is_size_known = simd.reduce_sum(size), True

    def replace(self, decay: float, weight: float) -> None:
        self.is_size_known = False
        for p in self.table:
            (left, right), n = self.get_factors(p), p.columns
            for row in range(p.rows):
                z = self.get_pointer(p.z, row * n)
                for i in range(0, n, SIMD_WIDTH):
                    magnitude = simd.absolute(left[row] * load(right, i, n))
                    decayed = flush_to_zero(decay * load(z, i, n))
                    store(z, i, n, simd.select_above(magnitude, 0.0, weight, decayed))

    def clear_traces(self) -> None:
        self.is_size_known = False
        for p in self.table:
            z, n = self.get_pointer(p.z), p.size
            for i in range(0, n, SIMD_WIDTH):
                store(z, i, n, 0.0)

    def compute_overlap(self) -> float:
        overlap = 0.0
        for p in self.table:
            (left, right), n, sums = self.get_factors(p), p.columns, broadcast(0.0, self.dtype_reference)
            for row in range(p.rows):
                for i in range(0, n, SIMD_WIDTH):
                    sums += left[row] * load(right, i, n) * load(self.get_pointer(p.z, row * n), i, n)
            overlap += p.lr * simd.reduce_sum(sums)
        return overlap

    def add_correction(self, amount: float) -> None:
        self.has_corrections = True
        for p in self.table:
            (left, right), n = self.get_factors(p), p.columns
            for row in range(p.rows):
                add_scaled_row(self.get_pointer(p.correction, row * n), amount * left[row], right, n)

    def scale_corrections(self, factor: float) -> None:
        if self.has_corrections:
            self.has_corrections = factor != 0
            for p in self.table:
                correction, n = self.get_pointer(p.correction), p.size
                for i in range(0, n, SIMD_WIDTH):
                    scaled = factor * load(correction, i, n)
                    store(correction, i, n, simd.select_above(broadcast(factor, scaled), 0.0, scaled, 0.0))

    def list_nonzero_gradient(self, indices: Any, amounts: FloatArray) -> int:
        p, count = self.table[0], 0
        left, right = self.get_factors(p)
        for row in range(p.rows):
            for i in range(p.columns if left[row] != 0 else 0):
                if right[i] != 0:
                    indices[count], amounts[count] = row * p.columns + i, left[row] * right[i]
                    count += 1
        return count

    def take_direction(self, p: Any, i: int, amount: float) -> Any:
        """The vector at `i` of amount·z + corrections. It sets those corrections to 0."""
        direction = amount * load(self.get_pointer(p.z), i, p.size)
        if self.has_corrections:
            direction += load(self.get_pointer(p.correction), i, p.size)
            store(self.get_pointer(p.correction), i, p.size, 0.0)
        return direction

    def move_weights(self, amount: float) -> None:
        for p in self.table:
            w, n = self.get_pointer(p.w), p.size
            if self.has_corrections:
                for i in range(0, n, SIMD_WIDTH):
                    store(w, i, n, load(w, i, n) + p.lr * self.take_direction(p, i, amount))
            else:
                add_scaled_row(w, p.lr * amount, self.get_pointer(p.z), n)
        self.has_corrections = False
