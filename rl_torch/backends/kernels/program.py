"""Runs a list of instructions forward and backward. A new architecture is new data, and costs no compile."""

import numpy as np
import torch

from rl_torch.backends.kernels import layers
from rl_torch.backends.kernels.grids import GridKernel
from rl_torch.compiler.graph.assembler import pad_size
from rl_torch.compiler.graph.instructions import Assembly, Op
from rl_torch.compiler.kernel import Kernel
from rl_torch.compiler.simd import SIMD_WIDTH, offset_pointer, store
from rl_torch.core.structs import Integer, StaticFlag, Struct

COMMON = (Op.LINEAR, Op.NORM, Op.LEAKY, Op.BINARY)
MAX_TRANSPOSED_SIZE = 2**16


class RareInstructions(Struct):
    """Those that a plain network lacks. They compile apart, so that its first run does not wait for them."""

    def __init__(self, assembly: Assembly) -> None:
        self.code, self.tables, self.dtype_reference = assembly.code, assembly.tables, assembly.gradients
        self.grids = GridKernel(assembly.grids)

    def forward(self, slot: int, position: int) -> None:
        op, reference = self.code[slot, position], self.dtype_reference
        table = offset_pointer(self.tables, op.table)
        if op.op == Op.GATHER:
            layers.compute_gather(op, reference, table)
        elif op.op == Op.UNARY:
            layers.compute_unary(op, reference)
        elif op.op == Op.SUM:
            layers.compute_row_sums(op, reference)
        elif op.op == Op.MAX:
            layers.compute_row_maxima(op, reference)
        elif op.op == Op.LOOKUP:
            layers.compute_lookup(op, reference, table)
        elif op.op == Op.COUNT:
            layers.compute_count(op, reference)
        elif op.op == Op.MONOMIALS:
            layers.compute_monomials(op, reference, table)
        else:
            layers.compute_grid(op, reference, self.grids)

    def backward(self, slot: int, position: int) -> None:
        op, reference = self.code[slot, position], self.dtype_reference
        table = offset_pointer(self.tables, op.table)
        if op.op == Op.GATHER:
            layers.differentiate_gather(op, reference, table)
        elif op.op == Op.UNARY:
            layers.differentiate_unary(op, reference)
        elif op.op == Op.SUM:
            layers.differentiate_row_sums(op, reference)
        elif op.op == Op.MAX:
            layers.differentiate_row_maxima(op, reference)
        elif op.op == Op.LOOKUP:
            layers.differentiate_lookup(op, reference, table)
        else:
            layers.differentiate_monomials(op, reference, table)

    def skip_instruction(self, slot: int, position: int) -> None:
        """Never called: it gives a program with no rare instruction the same type as the others."""


class Program(Struct):
    output, output_gradient = Integer(), Integer()
    has_transposes = StaticFlag()

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self.code = assembly, assembly.code
        self.slots, self.gradients = assembly.slots, assembly.gradients
        self.output, self.output_gradient = assembly.output, assembly.output_gradient
        self.backward_positions = np.flatnonzero(self.code[0]["d_out"])[::-1].copy()
        rare, is_rare = RareInstructions(assembly), ~np.isin(self.code[0]["op"], COMMON)
        self.run_rare_forward = Kernel(rare, "forward" if is_rare.any() else "skip_instruction")
        has_rare_gradient = is_rare[self.backward_positions].any()
        self.run_rare_backward = Kernel(rare, "backward" if has_rare_gradient else "skip_instruction")
        self.has_transposes = len(self.slots) > 2
        if self.has_transposes:
            self._allocate_transposes()

    def _allocate_transposes(self) -> None:
        """Many instances run at the same weights, which pays for a copy of each matrix in a faster layout."""
        first, second = self.code[:2]
        is_suitable = (first["op"] == Op.LINEAR) & (first["b"] == second["b"])  # so b is not an activation
        is_suitable &= (first["m"] >= SIMD_WIDTH // 2) & (first["n"] * first["m"] <= MAX_TRANSPOSED_SIZE)
        self._transposes = []
        for position in np.flatnonzero(is_suitable):
            size = first["n"][position] * pad_size(first["m"][position])
            self._transposes.append(torch.tensor(np.zeros(size, self.slots.dtype)))
            self.code["table"][:, position] = self._transposes[-1].data_ptr()

    def update_transposes(self) -> None:
        if self.has_transposes:
            for op in self.code[0]:
                if op.op == Op.LINEAR and op.table:
                    layers.transpose_weights(op, self.gradients)

    def forward(self, first_slot: int, end_slot: int) -> None:
        """Interleaves the slots, so that each hides the others' latency and finds the weights cached."""
        reference = self.gradients
        for position in range(self.code.shape[1]):
            if self.code[0, position].op == Op.LINEAR:
                for first in range(0, self.code[0, position].m, SIMD_WIDTH):
                    for slot in range(first_slot, end_slot):
                        op = self.code[np.uint64(slot), position]
                        if self.has_transposes and op.table:
                            layers.compute_transposed_linear(op, reference, first)
                        else:
                            layers.compute_linear(op, reference, first)
                continue
            for slot in range(first_slot, end_slot):
                op = self.code[np.uint64(slot), position]
                if op.op == Op.NORM:
                    layers.compute_norm(op, reference)
                elif op.op == Op.LEAKY:
                    layers.compute_leaky(op, reference)
                elif op.op == Op.BINARY:
                    layers.compute_binary(op, reference)
                else:
                    self.run_rare_forward(slot, position)

    def backward(self, slot: int, action: int, seed: float) -> None:
        """The gradients of seed·output[action], at the slot's latest forward pass."""
        reference, code = self.gradients, self.code[slot]
        for i in range(0, len(reference), SIMD_WIDTH):
            store(offset_pointer(reference, 0), i, len(reference), 0.0)
        reference[self.output_gradient + action] = seed
        for position in self.backward_positions:
            op = code[np.uint64(position)]
            if op.op == Op.LINEAR:
                layers.differentiate_linear(op, reference)
            elif op.op == Op.NORM:
                layers.differentiate_norm(op, reference)
            elif op.op == Op.LEAKY:
                layers.differentiate_leaky(op, reference)
            elif op.op == Op.BINARY:
                layers.differentiate_binary(op, reference)
            else:
                self.run_rare_backward(slot, position)
