"""The compiled forms of `rl_torch.backends.instances`."""

from typing import Any

import numpy as np

from rl_torch.backends.estimator import Estimator
from rl_torch.backends.instances import AttributeTable, Rows, StagedOps, Staging
from rl_torch.backends.kernels.base_ops import NO_SLOT
from rl_torch.backends.kernels.dense import DenseOps
from rl_torch.backends.kernels.layers import add_scaled_row
from rl_torch.compiler import layout
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.simd import SIMD_WIDTH, load, offset_pointer, store
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import Struct, StructList
from rl_torch.core.transition import TransitionBuffer


class WordTable(Struct):
    """An `AttributeTable` that swaps the words of the owner's buffer: numbers, and addresses."""

    def __init__(self, owner: Struct, rows: Rows) -> None:
        self._owner, self._rows, table = owner, rows, AttributeTable(owner, rows)
        self._members = [member for member in layout.link(owner).members if member.name in rows[0]]
        links = [member.name for member in self._members if not isinstance(member.type, type)]
        owner.linked_objects[layout.SWITCHED_NAMES] = tuple(links)
        table.save(0)
        words = []
        for index in reversed(range(len(rows))):
            table.load(index)
            offsets = [offset for member in self._members for offset in self._write_member(member)]
            words.append(owner.field_buffer.view(np.int64)[offsets])
        self.buffer, self.offsets = owner.field_buffer.view(np.int64), np.array(offsets, np.int64)
        self.words = np.array(words[::-1])

    def _write_member(self, member: layout.Member) -> range:
        """Returns the offsets of its words."""
        if member.name in self._owner.declared_fields:
            return range(member.offset, member.offset + 1)
        member_type, words, _ = layout.describe_value(getattr(self._owner, member.name)) or (None, [], None)
        if member_type != member.type:
            raise CompileError(f"Cannot compile: the type of {member.name} differs between environments.")
        return layout.write_words(self._owner, member.offset, words)

    def save(self, index: int) -> None:
        row, buffer = offset_pointer(self.words, index * len(self.offsets)), offset_pointer(self.buffer, 0)
        for k in range(len(self.offsets)):
            row[k] = buffer[self.offsets[k]]

    def load(self, index: int) -> None:
        row, buffer = offset_pointer(self.words, index * len(self.offsets)), offset_pointer(self.buffer, 0)
        for k in range(len(self.offsets)):
            buffer[self.offsets[k]] = row[k]

    def store_numbers(self) -> None:
        """Writes them back to the rows. Arrays and structs are modified in place."""
        for member in self._members:
            if member.type in (bool, int, float):
                column = self.words[:, self.offsets.tolist().index(member.offset)]
                numbers = column.view(np.float64) if member.type is float else column
                for row, number in zip(self._rows, numbers, strict=True):
                    row[member.name] = member.type(number)


class StagedDenseOps(StagedOps, DenseOps):
    def __init__(self, estimator: Estimator, aliases: Aliases, create_table: Any) -> None:
        super().__init__(estimator, aliases)
        self.staging = Staging(estimator, create_table)
        parameters, dtype = self.parameters, self.parameters.dtype_reference.dtype
        excluded_columns = [1, 2] if self.staging.isolates_weights else [0, 1, 2]  # of w, z and correction
        addresses = np.delete(self.weight_addresses, excluded_columns, axis=1)
        self.state_addresses = addresses.flatten()
        self.state_sizes = np.repeat(parameters.table["size"], addresses.shape[1])
        size = self.state_sizes.sum() if self.staging.is_isolated else 0
        self.saved_state, self.state_changes = np.zeros((2, size), dtype)

    def select_traces(self, index: int) -> None:
        parameters = self.parameters
        parameters.is_size_known, self.gradient_key = False, NO_SLOT
        self.latest_slot = 2 * index & len(self.keys) - 1
        for k in range(len(parameters.table)):
            p = parameters.table[k]
            p.z = self.weight_addresses[k, 1] = p.first_z + index * p.z_stride

    def prefetch_values(self, transitions: StructList[TransitionBuffer], index: int) -> None:
        """One forward pass for as many instances as there are pairs of slots."""
        if self.find_slot(transitions[index].next_obs) == NO_SLOT:
            first_slot = self.latest_slot & -2
            count = min((len(self.keys) - first_slot) // 2, len(transitions) - index)
            for k in range(count):
                self.write_input(first_slot + 2 * k, transitions[index + k].obs)
                self.write_input(first_slot + 2 * k + 1, transitions[index + k].next_obs)
            self.run_forward(first_slot, first_slot + 2 * count)
            for k in range(count):
                self.read_output(first_slot + 2 * k, transitions[index + k].obs)
                self.read_output(first_slot + 2 * k + 1, transitions[index + k].next_obs)

    def stage_trace(self, amount: float) -> None:
        parameters = self.parameters
        parameters.has_corrections = True
        for p in parameters.table:
            add_scaled_row(parameters.get_pointer(p.correction), amount, parameters.get_pointer(p.z), p.size)

    def scale_corrections(self, factor: float) -> None:
        self.parameters.scale_corrections(factor)

    def step_on_corrections(self) -> None:
        if self.steps_torch_kernel:
            self.optimizer.update(self, 0.0)
        else:
            self.move_weights(0.0)

    def commit(self) -> None:
        super().commit()
        self.program.update_transposes()

    def open(self) -> None:
        super().open()
        self.program.update_transposes()

    def discard_updates(self) -> None:
        super().discard_updates()
        self.invalidate_slots()

    def combine_state(self, is_saving: bool, is_staging: bool, factor: float) -> None:
        saved, changes = offset_pointer(self.saved_state, 0), offset_pointer(self.state_changes, 0)
        for k in range(len(self.state_addresses)):
            state, n = self.parameters.get_pointer(self.state_addresses[k]), self.state_sizes[k]
            for i in range(0, n, SIMD_WIDTH):
                if is_saving:
                    store(saved, i, n, load(state, i, n))
                    store(changes, i, n, 0.0)
                elif is_staging:
                    store(changes, i, n, load(changes, i, n) + (load(state, i, n) - load(saved, i, n)))
                    store(state, i, n, load(saved, i, n))
                else:
                    store(state, i, n, load(state, i, n) + factor * load(changes, i, n))
            saved, changes = offset_pointer(saved, n), offset_pointer(changes, n)

    def save_state(self) -> None:
        self.combine_state(True, False, 0.0)

    def stage_state(self) -> None:
        self.combine_state(False, True, 0.0)

    def commit_state(self, factor: float) -> None:
        self.combine_state(False, False, factor)
