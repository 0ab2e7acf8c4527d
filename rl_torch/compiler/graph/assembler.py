"""Collects instructions and the memory that they need, and lays both out as a program."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_torch.compiler.graph.instructions import INSTRUCTION, OPERANDS, PARAMETER, Assembly, Op, Weights
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.simd import SIMD_WIDTH
from rl_torch.features.grid import Grids


@dataclass(eq=False)
class Buffer:
    """A range of numbers: a tensor's own memory, or else a region of each slot."""

    size: int
    needs_gradient: bool = False
    tensor: Tensor | None = None
    is_constant: bool = False
    overwritten: bool = False  # by an operation in place, which leaves other views of it out of date
    offset: int = 0
    gradient: int | None = None


@dataclass(eq=False)
class Value:
    """A tensor of the traced code: the position in `buffer` of each of its elements.

    Reshaping, slicing, permuting and broadcasting are done by doing the same to `positions`.
    """

    buffer: Buffer
    positions: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.positions.shape

    @property
    def size(self) -> int:
        return self.positions.numel()

    @property
    def start(self) -> int:
        return int(self.positions[(0,) * self.positions.ndim])

    def reindex(self, positions: Tensor) -> Value:
        return Value(self.buffer, positions)

    def reshape(self, shape: Any) -> Value:
        return self.reindex(self.positions.reshape(shape))


def _create_view(buffer: Buffer, shape: Any) -> Value:
    return Value(buffer, torch.arange(buffer.size).reshape(shape))


def pad_size(size: int) -> int:
    return -(-size // SIMD_WIDTH) * SIMD_WIDTH


class Assembler:
    def __init__(self, dtype: torch.dtype, input_size: int) -> None:
        self.dtype = dtype
        self.input = Buffer(input_size)
        self.buffers = [self.input]
        self.instructions: list[dict[str, Any]] = []
        self.tables: list[Tensor] = [torch.zeros(1, dtype=torch.int64)]
        self.grids: list[tuple[Grids, list[int], int]] = []
        self.externals: dict[int, Buffer] = {}

    def add_external(self, tensor: Tensor) -> Value:
        """A parameter or a buffer, read in place."""
        if id(tensor) not in self.externals:
            self.externals[id(tensor)] = Buffer(tensor.numel(), tensor.requires_grad, tensor)
            self.buffers.append(self.externals[id(tensor)])
        return _create_view(self.externals[id(tensor)], tensor.shape)

    def add_constant(self, numbers: Any) -> Value:
        value = self.add_external(torch.as_tensor(numbers, dtype=self.dtype).detach().contiguous().clone())
        value.buffer.is_constant = True
        return value

    def as_value(self, operand: Any) -> Value:
        return operand if isinstance(operand, Value) else self.add_constant(operand)

    def allocate(self, shape: Any, needs_gradient: bool = False) -> Value:
        self.buffers.append(Buffer(math.prod(shape), needs_gradient))
        return _create_view(self.buffers[-1], shape)

    def add_table(self, numbers: Tensor) -> int:
        self.tables.append(numbers.reshape(-1))
        return sum(map(len, self.tables[:-1]))

    def _append(self, instruction: dict[str, Any]) -> None:
        """Keeps copies of the operands, since an operation in place later points a Value elsewhere."""
        self.instructions.append({name: copy.copy(item) for name, item in instruction.items()})

    def gather(self, source: Value, target: Value) -> None:
        step = {"op": Op.GATHER, "n": source.size, "table": self.add_table(source.positions)}
        self._append(step | {"a": _create_view(source.buffer, -1), "out": target})
        target.buffer.needs_gradient |= source.buffer.needs_gradient

    def contiguous(self, value: Value) -> Value:
        if value.positions.reshape(-1).equal(torch.arange(value.size) + value.start):
            return value
        tensor = value.buffer.tensor
        if tensor is not None and value.buffer.is_constant:
            return self.add_constant(tensor.reshape(-1)[value.positions])
        self.gather(value, gathered := self.allocate(value.shape))
        return gathered

    def emit(
        self, op: Op, shape: Any, operands: dict[str, Value], differentiable: bool = True, **settings: Any
    ) -> Value:
        operands = {name: self.contiguous(value) for name, value in operands.items()}
        needs_gradient = differentiable and any(value.buffer.needs_gradient for value in operands.values())
        out = self.allocate(shape, needs_gradient)
        self._append({"op": op, "out": out, **operands, **settings})
        return out

    def finish(self, output: Value, parameters: list[Tensor], aliases: Aliases, slot_count: int) -> Assembly:
        result = output
        is_in_order = output.positions.reshape(-1).equal(torch.arange(output.buffer.size))
        if output.buffer.tensor is not None or not output.buffer.needs_gradient or not is_in_order:
            self.gather(output, result := self.allocate(output.shape, needs_gradient=True))
        one, owners = self.add_constant([1.0]), [self.add_external(p).buffer for p in parameters]
        factored = self._choose_weight_gradients(owners)
        slot_size = gradients_size = 0
        for buffer in self.buffers:
            if buffer.tensor is None:
                buffer.offset, slot_size = slot_size, slot_size + pad_size(buffer.size)
            if buffer.needs_gradient and buffer not in factored:
                buffer.gradient, gradients_size = gradients_size, gradients_size + pad_size(buffer.size)
        # torch aligns its memory to cache lines, and NumPy does not.
        slots = torch.zeros(slot_count, slot_size, dtype=self.dtype)
        gradients = torch.zeros(gradients_size, dtype=self.dtype)
        itemsize = self.dtype.itemsize

        def get_address(value: Value, slot: int) -> int:
            if value.buffer.tensor is None:
                return slots[slot].data_ptr() + (value.buffer.offset + value.start) * itemsize
            return aliases.get(value.buffer.tensor).data_ptr() + value.start * itemsize

        def get_gradient_address(buffer: Buffer, start: int = 0) -> int:
            offset = buffer.gradient
            return 0 if offset is None else gradients.data_ptr() + (offset + start) * itemsize

        code = np.zeros((slot_count, len(self.instructions)), INSTRUCTION)
        for position, instruction in enumerate(self.instructions):
            for name, item in instruction.items():
                if name in OPERANDS:
                    code[name][:, position] = [get_address(item, slot) for slot in range(slot_count)]
                    code[f"d_{name}"][:, position] = get_gradient_address(item.buffer, item.start)
                else:
                    code[name][:, position] = item
        code["d_out"][(code["op"] == Op.GATHER) & (code["d_a"] == 0)] = 0

        table = np.zeros(len(parameters), PARAMETER)
        for row, buffer in zip(table, owners, strict=True):
            if step := factored.get(buffer):
                left, right = get_gradient_address(step["out"].buffer), get_address(step["a"], 0)
                shape, row["right_per_slot"] = (step["m"], step["n"]), get_address(step["a"], 1) - right
            else:
                left, right, shape = get_address(one, 0), get_gradient_address(buffer), (1, buffer.size)
            row["left"], row["right"], row["size"] = left, right, buffer.size
            row["rows"], row["columns"] = shape
        tensors = [aliases.get(buffer.tensor) for buffer in self.buffers if buffer.tensor is not None]
        arrays = code, torch.cat(self.tables).numpy(), slots.numpy(), gradients.numpy(), table
        return Assembly(*arrays, result.buffer.offset, result.buffer.gradient or 0, self.grids, tensors)

    def _choose_weight_gradients(self, parameters: list[Buffer]) -> dict[Buffer, dict[str, Any]]:
        """A weight matrix that is applied once, to one vector, needs no gradient of its own size."""
        uses = Counter(step[name].buffer for step in self.instructions for name in OPERANDS if name in step)
        factored = {}
        for step in self.instructions:
            if step["op"] == Op.LINEAR:
                weights = step["b"].buffer
                is_sole = weights in parameters and uses[weights] == step["rows"] == 1
                is_sole = is_sole and weights.size == step["m"] * step["n"]
                step["kind"] = Weights.SOLE if is_sole else Weights.SHARED
                if is_sole and step["n"] >= SIMD_WIDTH:
                    step["kind"], factored[weights] = Weights.FACTORED, step
        return factored
