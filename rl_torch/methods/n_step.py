"""n-step TD, SARSA, Expected SARSA and Q-learning."""

from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from rl_torch.core.structs import Count
from rl_torch.core.transition import Transition
from rl_torch.methods.forward_view import ForwardView
from rl_torch.methods.window import Window


class NStepTD(ForwardView):
    """Semi-gradient n-step TD: G = r₁ + γr₂ + ... + γⁿv(sₙ). Sutton and Barto, sections 7.3, 9.4 and 10.2."""

    _unused_hooks: ClassVar = {"get_trace_coefficient": "this method has no trace; use LambdaReturn"}
    n = Count()

    def get_horizon(self, window: Window) -> int:
        """How many rewards the oldest transition's return has. An exploratory action ends Watkins's early."""
        steps = min(self.n, len(window))
        for k in range(1, steps):
            if not window[k].greedy:
                return k
        return steps

    def target(self, window: Window) -> float:
        steps = self.get_horizon(window)
        target = self.next_value(window[steps - 1])
        for k in range(steps - 1, -1, -1):
            t = window[k]
            target = self._read_reward(t) + self.get_discount(t) * target
        return target

    def compute_importance(self, window: Window) -> float:
        """The product of the importance ratios along the return."""
        weight = self.weight(window[0])
        for k in range(1, min(self.n, len(window))):
            weight *= window[k].ratio
        return weight

    def update_oldest(self) -> float:
        target, weight = self.target(self.window), self.compute_importance(self.window)
        return self.apply_gradient_step(self.window.pop(), target, weight)

    def update(self, t: Transition) -> float | None:
        return self.update_ready_transitions(t, self.n)

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        n: int,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.n = n
        super().__init__(head, optimizer, gamma=gamma, bootstrap=bootstrap, engine=engine)
