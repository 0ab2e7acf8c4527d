"""Compiled ops for a linear head over binary features, at a cost that depends only on the active ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_torch.backends.autograd.sparse import updates_sparsely
from rl_torch.backends.eligibility import is_known_module
from rl_torch.backends.estimator import Estimator
from rl_torch.backends.kernels.base_ops import NO_SLOT, CompiledOps
from rl_torch.backends.kernels.grids import GridKernel, GridTable
from rl_torch.backends.kernels.lazy_weights import BASE, TRACE, LazyWeights
from rl_torch.backends.kernels.moments import add_compensated
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.kernel import Kernel
from rl_torch.compiler.simd import SIMD_WIDTH, Pointer, offset_pointer
from rl_torch.core.ops import PlainSGD
from rl_torch.core.structs import Flag, FloatArray, Integer, Real
from rl_torch.features import Concatenate
from rl_torch.features.grid import GridFeatures
from rl_torch.optim import TraceOptimizer

MAX_EXACT_COUNT = 2**24  # in float32


def _walk_grid_tables(features: nn.Module, inputs: list[int], start: int) -> Iterator[GridTable]:
    if isinstance(features, GridFeatures):
        yield features.grids, inputs, start
        return
    assert isinstance(features, Concatenate)
    selections = [inputs] * len(features.parts) if features.inputs is None else features.inputs
    for part, selection, first in zip(features.parts, selections, features.starts, strict=True):
        yield from _walk_grid_tables(part, [inputs[i] for i in selection], start + first)


class SparseOps(CompiledOps):
    lr = Real()
    rounds_inputs = Flag()
    evaluated_slot = Integer()  # the slot whose values are in `outputs`, or NO_SLOT
    newest_slot = Integer()  # the slot that was filled last
    visited_slot, visited_action = Integer(), Integer()

    @staticmethod
    def supports_estimator(estimator: Estimator) -> bool:
        return updates_sparsely(estimator) and all(map(is_known_module, estimator.head.modules()))

    def __init__(self, estimator: Estimator, aliases: Aliases) -> None:
        super().__init__(estimator, aliases)
        assert estimator.inputs is not None
        head: Any = estimator.head
        layout, dtype_reference = estimator.inputs.layout, estimator.get_dtype_reference()
        self.evaluated_slot = NO_SLOT
        self.grids = GridKernel(_walk_grid_tables(head.features, list(range(layout.size)), 0))
        batch = estimator.inputs.create_batch(layout.flat[None], dtype_reference)
        self.rounds_inputs, self.inputs = batch.dtype is torch.float32, np.zeros(layout.size)
        self.active = np.zeros((2, self.grids.size + SIMD_WIDTH), np.int64)
        self.indices, self.amounts = np.zeros(self.grids.size, np.int64), np.zeros(self.grids.size)
        weight = head.weight
        buffers = [estimator.get_buffer(weight, name) for name in estimator.get_buffer_names()]
        buffers = buffers or [dtype_reference.new_zeros(0)] * 3
        self.visits, self.visit_remainders, remainder = (aliases.get(b).view(-1).numpy() for b in buffers)
        trace = estimator.get_traces()["weight"]
        self.table = LazyWeights(aliases.get(weight), aliases.get(trace), remainder)
        self.table.load_state_dict(estimator.deferred)
        optimizer = estimator.optimizer
        self.optimizer = optimizer if isinstance(optimizer, TraceOptimizer) else PlainSGD()
        self.flush_updates = Kernel(self.table, "flush_updates")
        self.read_settings()

    def read_settings(self) -> bool:
        self.lr = self._estimator.get_groups().get(id(self._estimator.head.weight), {"lr": 0.0})["lr"]
        return updates_sparsely(self._estimator)

    def store_state(self) -> None:
        self._estimator.deferred = self.table.state_dict()

    def evaluate_slot(self, obs: FloatArray) -> int:
        slot = self.find_slot(obs)
        if slot == NO_SLOT:
            slot = self.newest_slot = 1 - self.newest_slot
            inputs, rounds = offset_pointer(self.inputs, 0), self.rounds_inputs
            for i in range(len(obs)):
                inputs[i] = np.float32(obs[i]) if rounds else obs[i]
            self.invalidate_slot(slot)
            self.grids.find_active(0, len(self.grids.blocks), inputs, self.get_slot_features(slot))
            self.table.copy_bases(self.get_slot_features(slot), self.grids.size)
            self.set_slot_key(slot, obs)
            self.evaluated_slot = NO_SLOT
        self.latest_slot = slot
        return slot

    def get_slot_features(self, slot: int) -> Pointer:
        return offset_pointer(self.active, slot * self.active.shape[1])

    def get_active_features(self, obs: FloatArray) -> Any:
        return self.active[self.evaluate_slot(obs), : self.grids.size]

    def values(self, obs: FloatArray) -> FloatArray:
        slot, values = self.evaluate_slot(obs), self.outputs[0]
        if slot != self.evaluated_slot:
            self.table.sum_weights(self.get_slot_features(slot), self.grids.size, values)
            for action in range(len(values)):
                self.divergence_detector.check_estimate(values[action])
            self.evaluated_slot = slot
        return values

    def extend_traces(self, obs: FloatArray, action: int, decay: float, kept: float, weight: float) -> float:
        self.check_action(action)
        slot, table = self.evaluate_slot(obs), self.table
        self.visited_slot, self.visited_action = slot, action
        self.evaluated_slot = NO_SLOT  # values round differently now, and a resumed run must match them
        scale = abs(table.scale * decay)
        if table.smallest_scale < scale and scale * table.smallest_scale < 1:
            table.scale *= decay
        else:
            self.flush_updates(decay)
        value = table.extend_traces(self.get_slot_features(slot), self.grids.size, action, kept, weight)
        return self.divergence_detector.check_estimate(value)

    def accumulate(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        return self.extend_traces(obs, action, decay, 1.0, weight)

    def replace(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        return self.extend_traces(obs, action, decay, 0.0, weight)

    def overlap(self, obs: FloatArray, action: int) -> float:
        self.check_action(action)
        raw_traces = 0.0
        for feature in self.get_active_features(obs):
            raw_traces += self.table.get_pair(feature, action)[TRACE]
        return self.lr * self.table.scale * raw_traces

    def correct(self, obs: FloatArray, action: int, amount: float) -> None:
        self.check_action(action)
        for feature in self.get_active_features(obs):
            self.table.add_to_weight(feature, action, self.lr * amount)

    def apply(self, error: float) -> None:
        super().apply(error)
        self.evaluated_slot = NO_SLOT

    def clear(self) -> None:
        self.flush_updates(0.0)
        self.evaluated_slot = NO_SLOT

    def features(self, obs: FloatArray, action: int) -> int:
        """Kept in order, which also brings hashed tiles that collide together."""
        self.check_action(action)
        count = 0
        for feature in self.get_active_features(obs):
            i, k = action * self.table.n_features + feature, count
            while k > 0 and self.indices[k - 1] >= i:
                k -= 1
            if k == count or self.indices[k] != i:
                for later in range(count, k, -1):
                    self.indices[later] = self.indices[later - 1]
                    self.amounts[later] = self.amounts[later - 1]
                self.indices[k], self.amounts[k] = i, 0.0
                count += 1
            self.amounts[k] += 1
        return count

    def shift(self, indices: Any, amounts: FloatArray, count: int) -> None:
        table = self.table
        self.check_shift(indices, amounts, count, len(table.w))
        table.publish_weights()
        for k in range(count):
            table.w[np.uint64(indices[k])] += amounts[k]
        self.open()

    def move(self, amount: float) -> None:
        self.table.movement += self.lr * amount * self.table.scale

    def trace_size(self) -> float:
        return self.lr * abs(self.table.scale) * self.table.l1_norm

    def count_visit(self) -> float:
        table, visits, action = self.table, offset_pointer(self.visits, 0), self.visited_action
        features, remainders = self.get_slot_features(self.visited_slot), offset_pointer(table.remainders, 0)
        for k in range(self.grids.size):
            index = action * table.n_features + features[k]
            if visits[index] < MAX_EXACT_COUNT:
                visits[index] += 1
            else:
                add_compensated(self.visits, self.visit_remainders, index, 1.0)
            table.get_pair(features[k], action)[BASE] += remainders[index]  # a base with a trace is exact
            remainders[index] = 0
        return float(self.grids.size)

    def move_per_visit(self, amount: float) -> None:
        table, visits = self.table, offset_pointer(self.visits, 0)
        live, step = offset_pointer(table.live, 0), self.lr * amount * table.scale
        for k in range(table.live_count):
            pair = table.get_live_pair(k)
            pair[BASE] += step * pair[TRACE] / max(visits[live[k]], 1.0)

    def open(self) -> None:
        self.table.adopt_edits()
        for slot in range(2):
            self.table.copy_bases(self.get_slot_features(slot), self.grids.size)
        self.evaluated_slot = NO_SLOT

    def close(self) -> None:
        self.table.publish_weights()
