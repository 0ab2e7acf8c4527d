"""TD(λ), SARSA(λ) and Watkins's Q(λ)."""

from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from rl_torch.core.structs import EnumField, Number
from rl_torch.core.transition import Transition
from rl_torch.heads.linear import has_binary_features
from rl_torch.methods.base import Method

NOT_BINARY = "Replacing traces are defined only for a LinearValue over binary features, such as tiles."


class TDLambda(Method):
    """Semi-gradient TD(λ): z = γλz + ∇v(s), w += αδz. Sutton and Barto, sections 12.2 and 12.7 to 12.10."""

    _updates_at_once: ClassVar = True
    lam = Number(0, 1)
    trace = EnumField("accumulating", "replacing")

    def target(self, t: Transition) -> float:
        """r + γ·next_value."""
        return self._read_reward(t) + self.get_discount(t) * self.next_value(t)  # it has no gradient

    def trace_decay(self, t: Transition) -> float:
        """γλ, with the discount of the step that led here. The trace decays by this times the coefficient."""
        return self.gamma * t.previous_discount * self.lam

    def extend_trace(self, t: Transition, weight: float) -> float:
        """Decays the trace and adds this step's gradient. Returns this step's estimate."""
        self.ops.trace_decay_rate = rate = self.trace_decay(t)
        decay = rate * self.get_trace_coefficient(t)
        if self.trace == "replacing":
            return self.ops.replace(t.obs, t.action, decay, weight)
        return self.ops.accumulate(t.obs, t.action, decay, weight)

    def update(self, t: Transition) -> float:
        target = self.target(t)
        error = target - self.extend_trace(t, self.weight(t))
        self.ops.apply(error)
        return error

    def _prepare_update(self, t: Transition) -> None:
        """The built-in `target` and `update` do both of these themselves, with one call of each hook."""
        if self._overrides_target:
            super()._prepare_update(t)
            if self.ops.has_buffers:
                self.ops.trace_decay_rate = self.trace_decay(t)

    def check(self, t: Transition) -> None:
        if self.trace == "replacing" and not self.ops.is_binary:
            raise ValueError(NOT_BINARY)

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        lam: float,
        trace: str = "accumulating",
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.lam, self.trace = lam, trace
        if trace == "replacing" and not has_binary_features(head):
            raise ValueError(NOT_BINARY)
        super().__init__(head, optimizer, gamma=gamma, bootstrap=bootstrap, engine=engine)
