"""SwiftTD and Swift-SARSA."""

import math
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_torch.core import validation
from rl_torch.core.structs import FloatArray, Integer, Number, Positive
from rl_torch.core.transition import Transition
from rl_torch.heads.linear import is_linear
from rl_torch.methods.true_online import TrueOnlineTDLambda

NEGLIGIBLE = 1e-12  # a trace is dropped below this fraction of its step size


class SwiftTD(TrueOnlineTDLambda):
    """True online TD(λ) that learns a step size for each weight, and bounds their sum.

    Javed, Sharifnassab and Sutton, 2024; arXiv 2507.19539 for action values. The names of the arrays are the
    paper's. The optimizer is plain SGD, and its `lr` at construction is every weight's first step size.
    `meta_lr` is θ, `max_step` η and `step_decay` ε.
    """

    _is_shareable: ClassVar = False
    meta_lr = Number(0)
    max_step, min_step = Positive(), Positive()
    step_decay = Number(1e-9, 1)
    live_count = Integer()  # `live` begins with the weights that have a trace
    live: NDArray[np.int64]
    is_live: NDArray[np.bool_]
    step_sizes: FloatArray
    z: FloatArray
    z_delta: FloatArray
    z_bar: FloatArray
    p: FloatArray
    h: FloatArray
    h_old: FloatArray
    h_next: FloatArray
    changes: FloatArray

    def update(self, t: Transition) -> float:
        target, value = self.target(t), self.ops.value(t.obs, t.action)
        old = self.exchange_old_value(t, value)
        self.decay_traces(self.trace_decay(t) * self.get_trace_coefficient(t))
        self.visit_features(self.ops.features(t.obs, t.action))
        self.learn_weights(target - old, value - old)
        return target - value

    def visit_features(self, active: int) -> None:
        """Extends the traces of the active features, and shrinks their step sizes if they would overshoot."""
        indices, amounts = self.ops.indices, self.ops.amounts
        rate, overlap = 0.0, 0.0
        for k in range(active):
            rate += self.step_sizes[indices[k]] * amounts[k] ** 2
            overlap += self.z[indices[k]] * amounts[k]
        for k in range(active):
            i, x = indices[k], amounts[k]
            if not self.is_live[i]:
                self.is_live[i], self.live[self.live_count] = True, i
                self.live_count += 1
            self.z_delta[i] = self.max_step / max(rate, self.max_step) * self.step_sizes[i] * x
            self.z[i] += self.z_delta[i] * (1 - overlap)
            self.p[i] += self.h_old[i] * x
            self.z_bar[i] += self.z_delta[i] * (1 - overlap - self.z_bar[i] * x)
            correction = self.h_old[i] * (self.z[i] - self.z_delta[i]) + self.h[i] * self.z_delta[i]
            self.h_next[i] = self.h[i] - x * correction
            if rate > self.max_step:
                self.step_sizes[i] *= self.step_decay ** (x * x)
                self.h[i] = self.h_old[i] = self.h_next[i] = self.z_bar[i] = 0.0

    def learn_weights(self, error: float, drift: float) -> None:
        """`drift` is how far the last update moved this step's estimate."""
        for k in range(self.live_count):
            i = self.live[k]
            self.changes[k] = error * self.z[i] - drift * self.z_delta[i]
            growth = min(self.meta_lr * (error - drift) * self.p[i] / self.step_sizes[i], 100.0)
            self.step_sizes[i] = min(max(self.step_sizes[i] * math.exp(growth), self.min_step), self.max_step)
            self.h_old[i] = self.h[i]
            self.h[i] = self.h_next[i] = self.h_next[i] + error * self.z_bar[i] - drift * self.z_delta[i]
            self.z_delta[i] = 0.0
        self.ops.shift(self.live, self.changes, self.live_count)

    def decay_traces(self, decay: float) -> None:
        """A weight leaves `live` one update after its trace ends, since that update still shifts its h."""
        kept = 0
        for k in range(self.live_count):
            i = self.live[k]
            if self.z[i] == 0 and self.h_old[i] == self.h[i] and self.p[i] == self.z_bar[i] == 0:
                self.is_live[i] = False
                continue
            factor = decay if abs(decay * self.z[i]) > NEGLIGIBLE * self.step_sizes[i] else 0.0
            self.z[i] = factor * self.z[i]
            self.p[i] = factor * self.p[i]
            self.z_bar[i] = factor * self.z_bar[i]
            self.live[kept] = i
            kept += 1
        self.live_count = kept

    def end_episode(self) -> None:
        self.decay_traces(0.0)

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        lam: float = 0.9,
        meta_lr: float = 1e-3,
        max_step: float = 0.1,
        min_step: float = 1e-10,
        step_decay: float = 0.999,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.meta_lr, self.max_step, self.min_step, self.step_decay = meta_lr, max_step, min_step, step_decay
        if not is_linear(head):
            raise ValueError(f"{type(self).__name__} needs a LinearValue, got {type(head).__name__}.")
        size = next(head.parameters()).numel()
        self.z, self.z_delta, self.z_bar, self.p = np.zeros((4, size))
        self.h, self.h_old, self.h_next, self.changes = np.zeros((4, size))
        self.live, self.is_live = np.zeros(size, np.int64), np.zeros(size, bool)
        super().__init__(head, optimizer, gamma=gamma, lam=lam, bootstrap=bootstrap, engine=engine)
        self.step_sizes = np.full(size, validation.check_positive("lr", optimizer.param_groups[0]["lr"]))

    def prepare_build(self) -> None:
        super().prepare_build()
        self._check_weight_count(self.z)

    @property
    def traces(self) -> dict[str, Tensor]:
        """The trace, which here includes the step sizes."""
        weight = self.main_estimator.get_dtype_reference()
        return {"weight": torch.from_numpy(self.z).view(weight.shape).to(weight)}
