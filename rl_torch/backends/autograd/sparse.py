"""The torch operations for large tables, touching only the weights whose traces still matter."""

from typing import Any

import torch
from torch import Tensor

from rl_torch.backends.autograd.dense import TorchOps
from rl_torch.backends.estimator import Estimator, head_has_hooks, is_plain_sgd, optimizer_has_hooks
from rl_torch.core.compat.torch import get_tensor_version
from rl_torch.core.compensated import add_compensated
from rl_torch.core.structs import FloatArray
from rl_torch.heads.linear import has_binary_features
from rl_torch.optim import ObGD, SampleAverage

WORTHWHILE_SIZE = 20_000  # below this, whole-tensor operations are faster than indexing


def get_negligible_trace(dtype: torch.dtype) -> float:
    """A sparse trace is dropped below 1/128 of the rounding error of a fresh one."""
    return torch.finfo(dtype).eps / 128


def updates_sparsely(estimator: Estimator) -> bool:
    """Whether an update leaves the weights with no trace alone."""
    head: Any = estimator.head
    optimizer = estimator.optimizer
    return (
        has_binary_features(head)
        and estimator.instance_count == 1
        and head.weight.requires_grad
        and head.weight.is_contiguous()
        and head.weight.shape == (estimator.n_outputs, head.features.n_features)
        and head.observation_moments is None
        and head.return_moments is None
        and (is_plain_sgd(optimizer) or type(optimizer) in (ObGD, SampleAverage))
    )


class SparseTorchOps(TorchOps):
    @staticmethod
    def supports_estimator(estimator: Estimator) -> bool:
        return (
            updates_sparsely(estimator)
            and estimator.get_dtype_reference().numel() >= WORTHWHILE_SIZE
            and not head_has_hooks(estimator.head)
            and not optimizer_has_hooks(estimator.optimizer)
        )

    def __init__(self, estimator: Estimator) -> None:
        super().__init__(estimator)
        self.w, self.z = self.weights[0].view(-1), self.traces[0].view(-1)
        self.live = self.visited = self.z.nonzero()[:, 0]
        self.trace_version = get_tensor_version(self.z)

    def is_stale(self) -> bool:
        return super().is_stale() or not self.supports_estimator(self.estimator)

    def _find_active(self, obs: FloatArray, action: int) -> Tensor:
        features: Any = self.head.features
        active = features.active(self.inputs.create_batch(obs[None], self.dtype_reference))[0]
        return active + action * features.n_features

    def _add_at(self, flat: Tensor, indices: Tensor, amount: float) -> None:
        flat.index_add_(0, indices, flat.new_full(indices.shape, amount))  # counts a repeated index twice

    def _decay_and_visit(self, obs: FloatArray, action: int, decay: float) -> float:
        self.visited = self._find_active(obs, action)
        value = self.divergence_detector.check_estimate(self.w[self.visited].sum().item())
        decayed = self.z[self.live] * decay
        is_significant = decayed.abs() > get_negligible_trace(self.z.dtype)
        self.z[self.live] = decayed * is_significant
        self.live = torch.cat([self.live[is_significant], self.visited]).unique()
        return value

    def accumulate(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value = self._decay_and_visit(obs, action, decay)
        self._add_at(self.z, self.visited, weight)
        return value

    def replace(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value = self._decay_and_visit(obs, action, decay)
        self.z[self.visited] = weight
        return value

    def overlap(self, obs: FloatArray, action: int) -> float:
        return self.get_step_sizes()[0] * self.z[self._find_active(obs, action)].sum().item()

    def correct(self, obs: FloatArray, action: int, amount: float) -> None:
        self._add_at(self.w, self._find_active(obs, action), self.get_step_sizes()[0] * amount)

    def clear(self) -> None:
        self.z[self.live] = 0
        self.live = self.live[:0]

    def features(self, obs: FloatArray, action: int) -> int:
        indices, counts = self._find_active(obs, action).unique(return_counts=True)
        self.indices, self.amounts = indices.cpu().numpy(), counts.cpu().double().numpy()
        return len(indices)

    def move_weights(self, amount: float) -> None:
        self.w.index_add_(0, self.live, self.z[self.live], alpha=self.get_step_sizes()[0] * amount)

    move = move_weights

    def trace_size(self) -> float:
        return self.get_step_sizes()[0] * self.z[self.live].abs().sum().item()

    def _get_flat_buffer(self, name: str) -> Tensor:
        return self.estimator.get_buffer(self.parameters[0], name).view(-1)

    def _add_compensated(self, flat: Tensor, name: str, indices: Tensor, increments: Tensor) -> None:
        remainders = self._get_flat_buffer(f"{name}_remainder")
        totals, dropped = flat[indices], remainders[indices]
        add_compensated(totals, dropped, increments)
        flat[indices], remainders[indices] = totals, dropped

    def count_visit(self) -> float:
        indices, counts = self.visited.unique(return_counts=True)
        self._add_compensated(self._get_flat_buffer("visits"), "visits", indices, counts)
        return len(self.visited)

    def move_per_visit(self, amount: float) -> None:
        remainders = self._get_flat_buffer("visits_remainder")
        visits = (self._get_flat_buffer("visits")[self.live] + remainders[self.live]).clamp(min=1)
        changes = self.z[self.live] / visits * (self.get_step_sizes()[0] * amount)
        self._add_compensated(self.w, "weight", self.live, changes)

    def open(self) -> None:
        super().open()
        if get_tensor_version(self.z) != self.trace_version:  # the user has edited the trace
            self.live = self.z.nonzero()[:, 0]

    def close(self) -> None:
        self.trace_version = get_tensor_version(self.z)
