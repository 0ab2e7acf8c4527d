"""Average-reward methods, for tasks that never end."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from rl_torch.core.structs import Integer, Number, Real
from rl_torch.core.transition import Transition
from rl_torch.methods.n_step import NStepTD
from rl_torch.methods.td_lambda import TDLambda

TERMINATED = "Average reward is defined for continuing tasks, but this episode terminated."


class AverageReward:
    """Updates r̄: at once, or in a vector run by the mean over the environments."""

    def _adjust_average_reward(self: Any, change: float) -> None:
        if self._is_vector:
            self._staged_change += change
            self._staged_count += 1
        else:
            self.average_reward += change

    def _commit_update(self: Any) -> None:
        self.average_reward += self._staged_change / max(self._staged_count, 1)
        self._staged_change, self._staged_count = 0.0, 0


class DifferentialTDLambda(AverageReward, TDLambda):
    """TD(λ) on r − r̄, with r̄ += βδ. Sutton and Barto, section 10.3; `lam=0` is their one-step box."""

    beta = Number(0, 1)
    average_reward = Number()
    _staged_change, _staged_count = Real(), Integer()

    def update(self, t: Transition) -> float:
        target, weight = self.target(t) - self.average_reward, self.weight(t)
        error = target - self.extend_trace(t, weight)
        self.ops.apply(error)
        self._adjust_average_reward(self.beta * weight * error)
        return error

    def check(self, t: Transition) -> None:
        super().check(t)
        if t.terminated:
            raise ValueError(TERMINATED)

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float = 1.0,
        lam: float,
        beta: float = 0.01,
        trace: str = "accumulating",
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.beta = beta
        options = {"trace": trace, "bootstrap": bootstrap, "engine": engine}
        super().__init__(head, optimizer, gamma=gamma, lam=lam, **options)


class DifferentialNStepTD(AverageReward, NStepTD):
    """n-step TD on r − r̄, with r̄ += βδ. Sutton and Barto, section 10.5."""

    beta = Number(0, 1)
    average_reward = Number()
    _staged_change, _staged_count = Real(), Integer()

    def update_oldest(self) -> float:
        window, average_reward, discount = self.window, self.average_reward, 1.0
        target, weight = self.target(window) - average_reward, self.compute_importance(window)
        for k in range(self.get_horizon(window) - 1):
            discount *= self.get_discount(window[k])
            target -= discount * average_reward
        error = self.apply_gradient_step(window.pop(), target, weight)
        self._adjust_average_reward(self.beta * weight * error)
        return error

    def check(self, t: Transition) -> None:
        if t.terminated:
            raise ValueError(TERMINATED)

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float = 1.0,
        n: int,
        beta: float = 0.01,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.beta = beta
        super().__init__(head, optimizer, gamma=gamma, n=n, bootstrap=bootstrap, engine=engine)
