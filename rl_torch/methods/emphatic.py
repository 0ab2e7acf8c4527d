"""Emphatic TD(λ)."""

from typing import ClassVar

from rl_torch.core.structs import Real
from rl_torch.core.transition import Transition
from rl_torch.methods.td_lambda import TDLambda


class EmphaticTDLambda(TDLambda):
    """TD(λ) with each gradient weighted by M = λI + (1 − λ)F, where F = γρF + I follows the interest I.

    Its expected update is stable off-policy for linear heads. Sutton and Barto, section 12.11.
    """

    _per_instance_names: ClassVar = (*TDLambda._per_instance_names, "follow_on", "last_ratio")
    follow_on, last_ratio = Real(), Real()

    def interest(self, t: Transition) -> float:
        """I: how much the error at `t.obs` matters."""
        return 1.0

    def extend_trace(self, t: Transition, weight: float) -> float:
        decay, coefficient, interest = self.trace_decay(t), self.get_trace_coefficient(t), self.interest(t)
        gamma = self.gamma * t.previous_discount
        lam = self.lam if decay == gamma * self.lam or gamma == 0 else decay / gamma
        # The ratio of the action that led here: for an action value, that includes its own action.
        ratio, self.last_ratio = coefficient if self.control else self.last_ratio, coefficient
        self.follow_on = gamma * ratio * self.follow_on + interest
        return super().extend_trace(t, (lam * interest + (1 - lam) * self.follow_on) * weight)

    def end_episode(self) -> None:
        self.ops.clear()
        self.follow_on = 0.0
