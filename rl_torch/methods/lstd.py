"""Least-squares TD(λ)."""

from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rl_torch.core.structs import EnumField, FloatArray
from rl_torch.core.transition import Transition
from rl_torch.core.validation import MAX_LSTD_WEIGHTS, check_positive, check_size_limit
from rl_torch.core.vectors import add_scaled, dot, fill
from rl_torch.heads.linear import is_linear
from rl_torch.methods.td_lambda import TDLambda


class LSTD(TDLambda):
    """Keeps w at the solution of Aw = b, for A = εI + Σz(x − γx′)ᵀ and b = εw₀ + Σzr.

    It has no step size, and so no optimizer; a step costs the square of the number of weights. Sutton and
    Barto, section 9.8, with the trace of TD(λ).
    """

    _is_shareable: ClassVar = False
    trace = EnumField("accumulating")
    inverse: FloatArray
    z: FloatArray
    row: FloatArray
    changes: FloatArray
    every_weight: NDArray[np.int64]
    _epsilon: float

    def update(self, t: Transition) -> float:
        error = self.target(t) - self.ops.value(t.obs, t.action)
        add_scaled(self.z, self.trace_decay(t) * self.get_trace_coefficient(t) - 1, self.z)
        weight = self.weight(t)  # which may evaluate the head, and so overwrite `indices`
        for k in range(self.ops.features(t.obs, t.action)):
            self.z[self.ops.indices[k]] += weight * self.ops.amounts[k]

        fill(self.row, 0.0)  # becomes (x − γx′)ᵀA⁻¹
        self.project_features(t.obs, t.action, 1.0)
        for action in range(len(t.next_mask)):
            derivative = self.get_next_value_derivative(t, action)
            if derivative != 0:
                self.project_features(t.next_obs, action, -self.get_discount(t) * derivative)

        denominator = 1 + dot(self.row, self.z)
        self.ops.divergence_detector.check_finite(error / denominator if denominator != 0 else np.inf)
        for i in range(len(self.z)):  # Sherman and Morrison's update of the inverse
            gain = dot(self.inverse[i], self.z) / denominator
            add_scaled(self.inverse[i], -gain, self.row)
            self.changes[i] = gain * error
        self.ops.shift(self.every_weight, self.changes, len(self.changes))
        return error

    def project_features(self, obs: FloatArray, action: int, scale: float) -> None:
        for k in range(self.ops.features(obs, action)):
            add_scaled(self.row, scale * self.ops.amounts[k], self.inverse[self.ops.indices[k]])

    def end_episode(self) -> None:
        fill(self.z, 0.0)

    def __init__(
        self,
        head: nn.Module,
        *,
        gamma: float,
        lam: float = 0.0,
        epsilon: float = 1.0,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        if not is_linear(head):
            raise ValueError(f"LSTD needs a LinearValue, got {type(head).__name__}.")
        size = next(head.parameters()).numel()
        check_size_limit("weights for LSTD", size, MAX_LSTD_WEIGHTS, "Use fewer features, or TDLambda.")
        self._epsilon = check_positive("epsilon", epsilon)
        self.inverse = np.eye(size) / self._epsilon
        self.z, self.row, self.changes = np.zeros((3, size))
        self.every_weight = np.arange(size)
        unused = torch.optim.SGD(head.parameters(), lr=0.0)
        super().__init__(head, unused, gamma=gamma, lam=lam, bootstrap=bootstrap, engine=engine)

    def prepare_build(self) -> None:
        super().prepare_build()
        self._check_weight_count(self.z)

    @property
    def epsilon(self) -> float:
        """It is part of A from the first step on, so it cannot be assigned."""
        return self._epsilon

    @property
    def traces(self) -> dict[str, Tensor]:
        weight = self.main_estimator.get_dtype_reference()
        return {"weight": torch.from_numpy(self.z).view(weight.shape).to(weight)}
