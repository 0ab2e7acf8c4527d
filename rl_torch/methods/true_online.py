"""True online TD(λ) and SARSA(λ)."""

from typing import ClassVar

import numpy as np
from torch import nn
from torch.optim import Optimizer

from rl_torch.backends.estimator import is_plain_sgd
from rl_torch.core.structs import EnumField, FloatArray
from rl_torch.core.transition import Transition
from rl_torch.core.vectors import copy
from rl_torch.heads.linear import is_linear
from rl_torch.methods.td_lambda import TDLambda


class TrueOnlineTDLambda(TDLambda):
    """z = γλz + (1 − αγλ z·x)x, w += α(δ + v − v_old)z − α(v − v_old)x.

    This is exactly the online λ-return algorithm, for a linear head and plain SGD. Sutton and Barto,
    sections 12.5 and 12.7.
    """

    _unused_hooks: ClassVar = {"weight": "a dutch trace is undefined for weighted updates; use TDLambda"}
    _per_instance_names: ClassVar = (*TDLambda._per_instance_names, "old_values")
    trace = EnumField("accumulating")
    old_values: FloatArray

    def exchange_old_value(self, t: Transition, value: float) -> float:
        """This step's estimate as it was before the last update. Remembers those of the next step."""
        old = float(self.old_values[t.action]) if self.episode_length > 1 else value
        if not t.terminated:
            copy(self.old_values, self.ops.values(t.next_obs))
        return old

    def update(self, t: Transition) -> float:
        ops, target = self.ops, self.target(t)
        decay = self.trace_decay(t) * self.get_trace_coefficient(t)
        value = ops.accumulate(t.obs, t.action, decay, 1 - decay * ops.overlap(t.obs, t.action))
        old = self.exchange_old_value(t, value)
        ops.correct(t.obs, t.action, old - value)
        ops.apply(target - old)
        return target - value

    def check(self, t: Transition) -> None:
        if t.ratio != 1 or t.next_ratio != 1:
            raise ValueError("True online TD is undefined with importance ratios. Use TDLambda or TDRC.")

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        lam: float,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.old_values = np.zeros(0)
        super().__init__(head, optimizer, gamma=gamma, lam=lam, bootstrap=bootstrap, engine=engine)

    def prepare_build(self) -> None:
        super().prepare_build()
        head, name = self.head, type(self).__name__
        if not (is_linear(head) or type(head) is nn.Linear):
            raise ValueError(f"{name} is defined only for a linear head, got {type(head).__name__}.")
        if not is_plain_sgd(self.optimizer):
            requirement = "plain SGD, with no momentum or weight decay"
            raise ValueError(f"{name} has the step size inside its trace, so it needs {requirement}.")

    def _allocate_arrays(self, obs_size: int, n_actions: int) -> None:
        super()._allocate_arrays(obs_size, n_actions)
        self.old_values = np.zeros(n_actions)
