"""What the compiled ops share: the cache of the last two observations, and the checks."""

import math
from typing import Any

import numpy as np
import torch

from rl_torch.backends.estimator import Estimator
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.simd import Pointer, cast_pointer, copy_bytes, offset_pointer
from rl_torch.core.ops import DIFFERENT_HEADS, Ops
from rl_torch.core.structs import Flag, FloatArray, Integer

NO_SLOT = -1


class CompiledOps(Ops):
    """A step looks at two observations, several times each, so the work on each is kept in a slot.

    Only the pair of slots that has `latest_slot` is searched. A vector run may have several pairs.
    """

    latest_slot = Integer()
    is_copyable = Flag()
    signature = Integer()  # of the shapes and types of the head's tensors

    def __init__(self, estimator: Estimator, aliases: Aliases, slot_count: int = 2) -> None:
        assert estimator.inputs is not None
        self._estimator = estimator
        estimator.configure_ops(self)
        self.keys = np.full((slot_count, estimator.inputs.layout.size), math.nan)
        self.outputs = np.zeros((slot_count, estimator.n_outputs))
        tensors = estimator.get_tensors()
        self.is_copyable = all(t.is_cpu and t.layout is torch.strided and t.is_contiguous() for t in tensors)
        tensors = list(map(aliases.get, tensors)) if self.is_copyable else []
        self._aliases, self.byte = aliases, np.zeros(1, np.int8)
        self.addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
        self.byte_counts = np.array([tensor.nbytes for tensor in tensors], np.int64)
        self.signature = hash(tuple((tensor.shape, tensor.dtype) for tensor in tensors))

    def read_settings(self) -> bool:
        """Takes the optimizer's current settings. False if these ops cannot follow them."""
        raise NotImplementedError

    def store_state(self) -> None:
        self._estimator.deferred = None

    def copy_weights(self, source: Any) -> None:
        if not (self.is_copyable and source.is_copyable):
            raise ValueError('copy_weights needs contiguous buffers on the CPU, or engine="autograd".')
        if self.signature != source.signature:
            raise ValueError(DIFFERENT_HEADS)
        source.close()
        self.close()
        for k in range(len(self.addresses)):
            target = cast_pointer(self.addresses[k], self.byte)
            origin = cast_pointer(source.addresses[k], self.byte)
            copy_bytes(target, origin, self.byte_counts[k])
        self.open()

    def get_slot_key(self, slot: int) -> Pointer:
        return offset_pointer(self.keys, slot * self.keys.shape[1])

    def has_key(self, slot: int, obs: FloatArray) -> bool:
        keys = self.get_slot_key(slot)
        for i in range(len(obs)):  # noqa: SIM110 - numba has no generators
            if keys[i] != obs[i]:
                return False
        return True

    def find_slot(self, obs: FloatArray) -> int:
        if len(obs) != self.keys.shape[1]:
            raise ValueError("The observation has the wrong size for this head.")
        if self.has_key(self.latest_slot, obs):
            return self.latest_slot
        return self.latest_slot ^ 1 if self.has_key(self.latest_slot ^ 1, obs) else NO_SLOT

    def invalidate_slot(self, slot: int) -> None:
        self.get_slot_key(slot)[0] = math.nan

    def set_slot_key(self, slot: int, obs: FloatArray) -> None:
        keys = self.get_slot_key(slot)
        for i in range(len(obs)):
            keys[i] = obs[i]

    def invalidate_slots(self) -> None:
        for slot in range(len(self.keys)):
            self.invalidate_slot(slot)

    def check_action(self, action: int) -> None:
        if not 0 <= action < self.outputs.shape[1]:
            raise ValueError("The action is out of range for this head.")

    def check_shift(self, indices: Any, amounts: FloatArray, count: int, size: int) -> None:
        if count > min(len(indices), len(amounts)):
            raise IndexError("shift was given fewer entries than its count.")
        change = 0.0
        for k in range(count):
            change += amounts[k]
            if not 0 <= indices[k] < size:
                raise IndexError("shift was given an index beyond the weights.")
        self.divergence_detector.check_finite(change)
