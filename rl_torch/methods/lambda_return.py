"""The λ-return, offline and truncated."""

from torch import nn
from torch.optim import Optimizer

from rl_torch.core.structs import Count, Number
from rl_torch.core.transition import Transition
from rl_torch.methods.forward_view import ForwardView


class LambdaReturn(ForwardView):
    """At an episode's end, moves each estimate toward G = r + γ((1 − λ)v(s′) + λG′).

    Sutton and Barto, section 12.1. It is written as in their section 12.9, which also holds off-policy and
    for Expected SARSA, so that it is the forward view of `TDLambda` in every case.
    """

    lam = Number(0, 1)

    def target(self, t: Transition, later_error: float) -> float:
        """The λ-return from `t`, given by how much the next λ-return exceeds its own estimate."""
        return self._read_reward(t) + self.get_discount(t) * (self.next_value(t) + self.lam * later_error)

    def compute_targets(self, steps: int) -> None:
        later_error = 0.0
        for k in range(steps - 1, -1, -1):
            t = self.window[k]
            self.window.targets[k] = target = self.target(t, later_error)
            self.window.weights[k] = self.weight(t)
            if k > 0:
                later_error = self.get_trace_coefficient(t) * (target - self.ops.value(t.obs, t.action))

    def update(self, t: Transition) -> float | None:
        self.window.append(t)
        if not t.ends_episode:
            return None
        self.compute_targets(len(self.window))
        return self.make_updates(len(self.window))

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
        self.lam = lam
        super().__init__(head, optimizer, gamma=gamma, bootstrap=bootstrap, engine=engine)


class TruncatedLambdaReturn(LambdaReturn):
    """The λ-return cut off after n steps, learned from n steps later. Sutton and Barto, section 12.3."""

    n = Count()

    def update_oldest(self) -> float:
        window = self.window
        self.compute_targets(min(self.n, len(window)))
        return self.apply_gradient_step(window.pop(), float(window.targets[0]), float(window.weights[0]))

    def update(self, t: Transition) -> float | None:
        return self.update_ready_transitions(t, self.n)

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        lam: float,
        n: int,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.n = n
        super().__init__(head, optimizer, gamma=gamma, lam=lam, bootstrap=bootstrap, engine=engine)
