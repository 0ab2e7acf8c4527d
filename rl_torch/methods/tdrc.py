"""Gradient-TD methods: TDRC(λ), TDC(λ) and QRC(λ)."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from rl_torch.core import validation
from rl_torch.core.ops import Ops
from rl_torch.core.structs import EnumField, FloatArray, Real
from rl_torch.core.transition import Transition
from rl_torch.heads import LinearValue
from rl_torch.heads.moments import RunningMoments
from rl_torch.methods.td_lambda import TDLambda
from rl_torch.optim import TraceOptimizer


class TDRC(TDLambda):
    """TD(λ) with a gradient correction, which keeps it stable off-policy. Elelimy et al., arXiv 2507.09087.

    A second head, `error_head`, learns the expected error H:
    w += α(δz − H∇v − z_H∇δ), θ += α_H(δz_θ − H∇H − βθ), where z_H is the trace of H itself.
    It starts as a copy of the head (at zero if linear), and learns by SGD at `error_lr`, by default a tenth
    of the optimizer's. With importance ratios and λ = β = 0, this is Sutton and Barto's TDC, section 11.7.
    """

    _per_instance_names: ClassVar = (*TDLambda._per_instance_names, "error_trace")
    trace = EnumField("accumulating")
    error_trace = Real()
    error_ops: Ops
    error_head: nn.Module
    error_optimizer: Optimizer
    next_value_derivatives: FloatArray

    def update(self, t: Transition) -> float:
        ops, weight = self.ops, self.weight(t)
        discount, derivatives = self.get_discount(t), self.next_value_derivatives
        target, decay = self.target(t), self.trace_decay(t) * self.get_trace_coefficient(t)
        for action in range(len(derivatives)):
            derivatives[action] = self.get_next_value_derivative(t, action)
        error = target - ops.accumulate(t.obs, t.action, decay, weight)
        expected_error = weight * self.error_ops.accumulate(t.obs, t.action, decay, weight)
        self.error_trace = decay * self.error_trace + expected_error

        ops.correct(t.obs, t.action, self.error_trace - expected_error)
        for action in range(len(derivatives)):
            if derivatives[action] != 0:
                ops.correct(t.next_obs, action, -discount * float(derivatives[action]) * self.error_trace)
        ops.apply(error)
        self.error_ops.correct(t.obs, t.action, -expected_error)
        self.error_ops.apply(error)
        return error

    def end_episode(self) -> None:
        self.ops.clear()
        self.error_trace = 0.0

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        lam: float,
        beta: float = 1.0,
        error_lr: float | None = None,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        if isinstance(optimizer, TraceOptimizer):
            raise ValueError(
                f"{type(optimizer).__name__} is undefined for {type(self).__name__}, whose update is not a "
                "multiple of the trace. Use a torch optimizer."
            )
        self.next_value_derivatives = np.zeros(0)
        super().__init__(head, optimizer, gamma=gamma, lam=lam, bootstrap=bootstrap, engine=engine)
        statistics = {id(module): module for module in head.modules() if isinstance(module, RunningMoments)}
        self.error_head = copy.deepcopy(head, statistics)
        if isinstance(self.error_head, LinearValue):
            nn.init.zeros_(self.error_head.weight)
        self.error_optimizer = torch.optim.SGD(self.error_head.parameters())
        self.beta = beta
        self.error_lr = optimizer.param_groups[0]["lr"] / 10 if error_lr is None else error_lr
        self.error_ops = self.register_head("error_head", self.error_head, self.error_optimizer)

    @property
    def beta(self) -> float:
        return self.error_optimizer.param_groups[0]["weight_decay"]

    @beta.setter
    def beta(self, beta: float) -> None:
        self.error_optimizer.param_groups[0]["weight_decay"] = validation.check_number("beta", beta, 0)

    @property
    def error_lr(self) -> float:
        return self.error_optimizer.param_groups[0]["lr"]

    @error_lr.setter
    def error_lr(self, error_lr: float) -> None:
        self.error_optimizer.param_groups[0]["lr"] = validation.check_number("error_lr", error_lr, 0)

    def _allocate_arrays(self, obs_size: int, n_actions: int) -> None:
        super()._allocate_arrays(obs_size, n_actions)
        self.next_value_derivatives = np.zeros(n_actions)


class TDC(TDRC):
    """TDRC with no regularization: β = 0."""

    def __init__(self, head: nn.Module, optimizer: Optimizer, *, beta: float = 0.0, **settings: Any) -> None:
        super().__init__(head, optimizer, beta=beta, **settings)


class QRC(TDRC):
    """TDRC for Q-learning."""

    def __init__(
        self, head: nn.Module, optimizer: Optimizer, *, bootstrap: str = "max", **settings: Any
    ) -> None:
        super().__init__(head, optimizer, bootstrap=bootstrap, **settings)
