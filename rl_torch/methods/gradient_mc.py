"""Gradient Monte Carlo."""

from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from rl_torch.core.structs import BoolField
from rl_torch.core.transition import Transition
from rl_torch.methods.forward_view import ForwardView


class GradientMC(ForwardView):
    """At an episode's end, w += α(G − v(s))∇v(s) for each of its steps. Sutton and Barto, section 9.3.

    A truncated episode has no complete return, so it bootstraps from its last observation. `first_visit`
    skips the repeats of an observation (and action) within an episode.
    """

    _unused_hooks: ClassVar = {"get_trace_coefficient": "this method has no trace; use LambdaReturn"}
    first_visit = BoolField()

    def target(self, t: Transition, later: float) -> float:
        """The return from `t`, given the return that followed it."""
        return self._read_reward(t) + self.get_discount(t) * later

    def update(self, t: Transition) -> float | None:
        window = self.window
        window.append(t)
        if not t.ends_episode:
            return None
        later, later_ratios = self.next_value(t), 1.0
        for k in range(len(window) - 1, -1, -1):
            step = window[k]
            window.targets[k] = later = self.target(step, later)
            window.weights[k] = self.weight(step) * later_ratios
            later_ratios *= step.ratio
            if k > 0 and not step.greedy:
                later = self.next_value(window[k - 1])
        return self.make_updates(len(window) - (window.mark_repeats() if self.first_visit else 0))

    def check(self, t: Transition) -> None:
        if self.first_visit and not self.current_transition.is_discrete:
            raise ValueError("first_visit is undefined for continuous observations, which never repeat.")

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        first_visit: bool = False,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.first_visit = first_visit
        super().__init__(head, optimizer, gamma=gamma, bootstrap=bootstrap, engine=engine)
