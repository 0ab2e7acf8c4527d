"""Compiled ops for any head that can be traced to a program."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_torch.backends.estimator import Estimator
from rl_torch.backends.kernels import optimizers
from rl_torch.backends.kernels.base_ops import NO_SLOT, CompiledOps
from rl_torch.backends.kernels.moments import MomentsKernel
from rl_torch.backends.kernels.parameters import Parameters
from rl_torch.backends.kernels.program import Program
from rl_torch.compiler.graph import tracing
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.kernel import Kernel
from rl_torch.compiler.simd import SIMD_WIDTH, broadcast, load, mask_tail, offset_pointer, reduce_sum
from rl_torch.compiler.weight_view import create_weight_view, pad_to_pair
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import FloatArray, Integer, StaticFlag
from rl_torch.core.vectors import copy
from rl_torch.heads.inputs import InputFormat
from rl_torch.heads.linear import is_linear
from rl_torch.heads.recurrence import perturb_observation
from rl_torch.heads.side_effects import preserve_buffers_and_rng

TOLERANCES = {torch.float32: 2e-3, torch.float64: 1e-8}
MIN_BATCHED_INSTANCES, MAX_SLOT_COUNT = 8, 16


class DenseOps(CompiledOps):
    gradient_key = Integer()  # the slot and action of the gradient that the program holds, or NO_SLOT
    steps_torch_kernel = StaticFlag()

    def __init__(self, estimator: Estimator, aliases: Aliases) -> None:
        slot_count = MAX_SLOT_COUNT if estimator.instance_count >= MIN_BATCHED_INSTANCES else 2
        super().__init__(estimator, aliases, slot_count)
        assert estimator.inputs is not None
        trainable, reference = estimator.get_trainable(), estimator.get_dtype_reference()
        assembler, output, self.constants = tracing.assemble_head(estimator.head, estimator.inputs, reference)
        estimator.check_output_count(output.size)
        self._tensors = [parameter for parameter, _ in trainable]
        assembly = assembler.finish(output, list(self._tensors), aliases, slot_count)
        self.program = Program(assembly)
        self.parameters = Parameters(assembly.parameters, trainable, reference, aliases)
        # These compile apart, so that all methods share them.
        self.run_forward = Kernel(self.program, "forward")
        self.run_backward = Kernel(self.program, "backward")
        self.accumulate_traces = Kernel(self.parameters, "accumulate")
        self.move_weights = Kernel(self.parameters, "move_weights")
        self.observation_moments = MomentsKernel(estimator, "observation_moments", aliases)
        self.return_moments = MomentsKernel(estimator, "return_moments", aliases)
        self.update_observation_moments = self.observation_moments.create_kernel()
        self.update_return_moments = self.return_moments.create_kernel()
        self.gradient_key = NO_SLOT
        n_features = trainable[0][0].numel() if trainable and is_linear(estimator.head) else 0
        self.indices, self.amounts = np.zeros(n_features, np.int64), np.zeros(n_features)
        self.optimizer = optimizers.attach_optimizer(estimator, self._tensors, self.parameters, aliases)
        self.steps_torch_kernel = isinstance(self.optimizer, optimizers.TorchOptimizer)
        # What a per-weight rule can name, and for each parameter where that is.
        self.weight_names = ("w", "z", "correction", *estimator.get_buffer_names())
        addresses = [assembly.parameters[name] for name in self.weight_names[:3]]
        for name in self.weight_names[3:]:
            addresses.append([aliases.get(estimator.get_buffer(p, name)).data_ptr() for p in self._tensors])
        self.weight_addresses = np.array(addresses, np.int64).T.copy()
        self.read_settings()
        self._check_against_autograd(estimator.inputs)

    def read_settings(self) -> bool:
        return optimizers.read_settings(self._estimator, self._tensors, self.parameters, self.optimizer)

    def _check_against_autograd(self, inputs: InputFormat) -> None:
        estimator, program = self._estimator, self.program
        obs, dtype_reference = perturb_observation(inputs), estimator.get_dtype_reference()
        with preserve_buffers_and_rng(estimator.head), torch.inference_mode(False), torch.enable_grad():
            batch = inputs.create_batch(obs[None], dtype_reference)
            outputs = estimator.head(batch).reshape(-1)
            is_repeatable = outputs.nan_to_num().equal(estimator.head(batch).reshape(-1).nan_to_num())
            tensors: list[Tensor] = [outputs]
            if outputs.requires_grad:
                tensors += torch.autograd.grad(outputs[-1], self._tensors, materialize_grads=True)
        program.slots[0, : len(obs)] = obs
        if program.has_transposes:
            Kernel(program, "update_transposes")()
        self.run_forward(0, 1)
        self.run_backward(0, len(outputs) - 1, 1.0)
        actual = [program.slots[0, program.output :][: len(outputs)], *self.parameters.read_gradients()]
        expected = [tensor.detach().to_dense().numpy().ravel() for tensor in tensors]
        scale = max(np.abs(array[np.isfinite(array)]).max(initial=1e-30) for array in expected)
        tolerance = TOLERANCES[dtype_reference.dtype] * scale
        pairs = zip(actual, expected, strict=False)
        if not is_repeatable or any((np.abs(a - e) > tolerance).any() for a, e in pairs):
            raise CompileError(
                f"Cannot compile {type(estimator.head).__name__}: its traced form disagrees with autograd. "
                'Does forward use no_grad, += on a shared tensor, or random numbers? Use engine="autograd".'
            )

    def write_input(self, slot: int, obs: FloatArray) -> None:
        inputs = offset_pointer(self.program.slots, slot * self.program.slots.shape[1])
        self.invalidate_slot(slot)  # in case the forward pass raises
        for i in range(len(obs)):
            inputs[i] = obs[i]

    def read_output(self, slot: int, obs: FloatArray) -> None:
        program, n_outputs = self.program, self.outputs.shape[1]
        output = offset_pointer(program.slots, slot * program.slots.shape[1] + program.output)
        for action in range(n_outputs):
            offset_pointer(self.outputs, slot * n_outputs)[action] = output[action]
        self.set_slot_key(slot, obs)

    def evaluate_slot(self, obs: FloatArray) -> int:
        slot = self.find_slot(obs)
        if slot == NO_SLOT:
            # The latest gradient is made of its slot's activations, and an optimizer may still need it.
            slot = (self.latest_slot if self.gradient_key == NO_SLOT else self.parameters.slot) ^ 1
            self.write_input(slot, obs)
            self.run_forward(slot, slot + 1)
            self.read_output(slot, obs)
        self.latest_slot = slot
        return slot

    def expect(self, obs: FloatArray, next_obs: FloatArray) -> None:
        if self.gradient_key == NO_SLOT and self.find_slot(next_obs) == NO_SLOT == self.find_slot(obs):
            slot = self.latest_slot & -2
            self.write_input(slot, obs)
            self.write_input(slot + 1, next_obs)
            self.run_forward(slot, slot + 2)
            self.read_output(slot, obs)
            self.read_output(slot + 1, next_obs)

    def invalidate_slots(self) -> None:
        super().invalidate_slots()
        self.gradient_key = NO_SLOT

    def compute_gradient(self, obs: FloatArray, action: int) -> float:
        """Returns the estimate."""
        self.check_action(action)
        slot = self.evaluate_slot(obs)
        value = self.divergence_detector.check_estimate(self.outputs[slot, action])
        if self.gradient_key != slot + MAX_SLOT_COUNT * action:
            self.run_backward(slot, action, 1 / self.unit())
            self.gradient_key, self.parameters.slot = slot + MAX_SLOT_COUNT * action, slot
        return value

    def values(self, obs: FloatArray) -> FloatArray:
        values = self.outputs[self.evaluate_slot(obs)]
        for value in values:
            self.divergence_detector.check_estimate(value)
        return values

    def accumulate(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value = self.compute_gradient(obs, action)
        self.accumulate_traces(decay, weight)
        self.last_decay = decay
        return value

    def replace(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value = self.compute_gradient(obs, action)
        self.parameters.replace(decay, weight)
        self.last_decay = decay
        return value

    def overlap(self, obs: FloatArray, action: int) -> float:
        self.compute_gradient(obs, action)
        return self.parameters.compute_overlap()

    def correct(self, obs: FloatArray, action: int, amount: float) -> None:
        self.compute_gradient(obs, action)
        self.parameters.add_correction(amount / self.unit())

    def apply(self, error: float) -> None:
        super().apply(error)
        self.invalidate_slots()

    def clear(self) -> None:
        self.parameters.clear_traces()

    def features(self, obs: FloatArray, action: int) -> int:
        if len(self.indices) == 0:
            raise ValueError("Only a LinearValue that is not frozen has features.")
        self.compute_gradient(obs, action)
        return self.parameters.list_nonzero_gradient(self.indices, self.amounts)

    def shift(self, indices: Any, amounts: FloatArray, count: int) -> None:
        self.check_shift(indices, amounts, count, len(self.indices))
        for k in range(count):
            self.parameters.get_pointer(self.parameters.table[0].w)[indices[k]] += amounts[k]
        self.invalidate_slots()

    def sum_weight_terms(self, rule: Callable[..., Any], *arguments: float) -> tuple[float, float]:
        parameters = self.parameters
        first_sums = second_sums = zero = broadcast(0.0, parameters.dtype_reference)
        for k in range(len(parameters.table)):
            parameter, addresses = parameters.table[k], offset_pointer(self.weight_addresses[k], 0)
            (left, right), n, lr = parameters.get_factors(parameter), parameter.columns, parameter.lr
            for row in range(parameter.rows):
                scale, start = left[row], row * n
                for i in range(0, n, SIMD_WIDTH):
                    g = scale * load(right, i, n)
                    p = create_weight_view(self.weight_names, addresses, start + i, start + n, g, lr)
                    first, second = pad_to_pair(rule(p, *arguments), zero)
                    first_sums += mask_tail(first, i, n)
                    second_sums += mask_tail(second, i, n)
        return np.float64(reduce_sum(first_sums)), np.float64(reduce_sum(second_sums))

    def move(self, amount: float) -> None:
        self.move_weights(amount)

    def trace_size(self) -> float:
        return self.parameters.trace_size if self.parameters.is_size_known else super().trace_size()

    def track_observation(self, obs: FloatArray) -> None:
        if len(self.observation_moments.mean):
            copy(self.observation_moments.sample, obs)
            self.update_observation_moments()
            self.invalidate_slots()

    def track_return(self, discounted_return: float) -> None:
        if len(self.return_moments.mean):
            self.return_moments.sample[0] = discounted_return
            self.update_return_moments()
            self.invalidate_slots()

    def unit(self) -> float:
        return float(self.return_moments.deviation[0]) if len(self.return_moments.mean) else 1.0

    def open(self) -> None:
        self.invalidate_slots()
        self.parameters.is_size_known = False
