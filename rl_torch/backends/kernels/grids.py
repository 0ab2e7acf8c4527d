"""The kernel of `active_cells`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rl_torch.compiler.simd import SIMD_WIDTH, Pointer, floor, load, offset_pointer, store_integers
from rl_torch.core.structs import Integer, Real, Struct, raises_in_python
from rl_torch.features.grid import HASH_PRIME, Grids

AXIS = np.dtype([("input", "i8"), ("low", "f8"), ("scale", "f8"), ("top", "f8"), ("states", "i8")])
BLOCK = np.dtype([(name, "i8") for name in ("axis", "end_axis", "size", "is_hashed")])
type GridTable = tuple[Grids, list[int], int]  # with the indices of its inputs, and of its first feature


def _pad_vector(numbers: Any) -> Any:
    return np.pad(numbers, (0, SIMD_WIDTH - len(numbers)))


class GridKernel(Struct):
    """Grids are processed in blocks of SIMD_WIDTH, and a block lists only the axes that its grids use."""

    size = Integer()  # the number of grids
    invalid_axis = Integer()
    invalid_value = Real()

    def __init__(self, tables: Iterable[GridTable]) -> None:
        axes, blocks, offsets, strides, origins, moduli, firsts = ([] for _ in range(7))  # type: ignore[var-annotated]
        starts = [0]  # of each table's blocks
        self._origins: list[tuple[Grids, int]] = []
        for table, inputs, start in tables:
            for first in range(0, len(table.first), SIMD_WIDTH):
                grids, is_hashed = slice(first, first + SIMD_WIDTH), table.modulus.any()
                used = np.flatnonzero(table.strides[:, grids].any(1))
                blocks.append((len(axes), len(axes) + len(used), len(table.first[grids]), is_hashed))
                for a in used:
                    axis = table.low[a], table.scale[a], table.top[a], table.states[a]
                    axes.append((inputs[table.inputs[a]], *axis))
                    offsets.append(_pad_vector(table.offsets[a, grids]))
                    strides.append(_pad_vector(table.strides[a, grids]))
                    self._origins.append((table, int(a)))
                firsts.append(_pad_vector(start + table.first[grids]))
                origins.append(_pad_vector(table.origin[grids]) + (0 if is_hashed else firsts[-1]))
                moduli.append(_pad_vector(table.modulus[grids]))
            starts.append(len(blocks))
        self.axes, self.blocks, self.starts = np.array(axes, AXIS), np.array(blocks, BLOCK), np.array(starts)
        self.offsets, self.strides = np.array(offsets, float).ravel(), np.array(strides, float).ravel()
        self.origins = np.array(origins, float).ravel()
        self.moduli, self.firsts = (np.array(rows, np.int64).ravel() for rows in (moduli, firsts))
        self.size = int(self.blocks["size"].sum())
        self.scratch = np.zeros(self.size + SIMD_WIDTH, np.int64)

    def find_active(self, first_block: int, end_block: int, inputs: Pointer, active: Pointer) -> None:
        """Writes the active feature of each grid in those blocks. `active` has SIMD_WIDTH spare elements."""
        offsets, strides = offset_pointer(self.offsets, 0), offset_pointer(self.strides, 0)
        axes, count = self.axes, 0
        for b in range(first_block, end_block):
            block = self.blocks[np.uint64(b)]
            index = load(offset_pointer(self.origins, b * SIMD_WIDTH), 0, SIMD_WIDTH)
            for a in range(block.axis, block.end_axis):
                axis = axes[np.uint64(a)]
                distance = inputs[axis.input] - axis.low
                if distance != distance or (
                    axis.states and not (0 <= distance < axis.states and distance == int(distance))
                ):
                    self.invalid_axis, self.invalid_value = a, inputs[axis.input]
                    self.raise_error()
                position = min(max(distance * axis.scale, 0.0), axis.top)
                cells = floor(position + load(offset_pointer(offsets, a * SIMD_WIDTH), 0, SIMD_WIDTH))
                index += cells * load(offset_pointer(strides, a * SIMD_WIDTH), 0, SIMD_WIDTH)
            store_integers(active, count, index)
            for k in range(block.size if block.is_hashed else 0):
                grid = b * SIMD_WIDTH + k
                active[count + k] = self.firsts[grid] + active[count + k] % HASH_PRIME % self.moduli[grid]
            count += block.size

    @raises_in_python
    def raise_error(self) -> None:
        table, axis = self._origins[self.invalid_axis]
        raise table.create_input_error(axis, self.invalid_value)
