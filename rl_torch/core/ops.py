"""The operations that methods and optimizers are written against. Each backend implements them."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from rl_torch.core import weight_rules
from rl_torch.core.errors import DivergenceError
from rl_torch.core.structs import Flag, FloatArray, Integer, Real, StaticFlag, Struct, raises_in_python

DIVERGENCE_FACTOR = 1e6
DIFFERENT_HEADS = "copy_weights needs two heads whose parameters and buffers have the same shapes and types."


class DivergenceDetector(Struct):
    """Raises when an estimate is not finite, or is a million times what the rewards so far can explain."""

    has_learned = Flag()
    initial_magnitude = Real()  # the largest weight or estimate before the first update
    largest_reward = Real()
    longest_episode = Integer()
    return_bound = Real()
    limit = Real()  # it only grows, so it is recomputed only when an estimate exceeds it
    invalid_value = Real()

    def record_reward(self, reward: float, gamma: float, episode_length: int) -> None:
        if abs(reward) > self.largest_reward or episode_length > self.longest_episode:
            self.largest_reward = max(self.largest_reward, abs(reward))
            self.longest_episode = max(self.longest_episode, episode_length)
            horizon = 1 / max(1 - gamma, 1 / self.longest_episode)
            self.return_bound = max(self.return_bound, self.largest_reward * horizon)

    def check_estimate(self, estimate: float) -> float:
        """Returns `estimate`."""
        if not abs(estimate) <= self.limit:
            self.update_limit(estimate)
        return estimate

    def update_limit(self, estimate: float) -> None:
        if not self.has_learned and math.isfinite(estimate):
            self.initial_magnitude = max(self.initial_magnitude, abs(estimate))
            return
        self.limit = DIVERGENCE_FACTOR * max(self.initial_magnitude + self.return_bound, 1.0)
        if not abs(estimate) <= self.limit:
            self.report_value(estimate)

    def check_finite(self, change: float) -> None:
        """Called before the weights change."""
        if not math.isfinite(change):
            self.report_value(change)
        self.has_learned = True

    def report_value(self, invalid_value: float) -> None:
        self.invalid_value = invalid_value
        self.raise_error()

    @raises_in_python
    def raise_error(self) -> None:
        raise DivergenceError(
            f"Learning diverged: an estimate reached {self.invalid_value:.3g}, while the rewards and the "
            f"starting estimates explain about {self.initial_magnitude + self.return_bound:.3g}. The likely "
            "cause is too large a step size: lower optimizer.lr or lam, scale the inputs, or use "
            "rl.optim.ObGD. Off-policy bootstrapping can diverge at any step size."
        )


class UpdateRule(Protocol):
    """A `TraceOptimizer`, `PlainSGD`, or the kernel of one of torch's optimizers."""

    def update(self, ops: Ops, error: float) -> None: ...


class Ops(Struct):
    """One head, its trace z and its optimizer. `obs` is a flat float64 vector; a V head has action 0.

    g is the gradient that `accumulate` or `replace` took last, and lr each parameter's step size.
    """

    is_built_by_engine: ClassVar = True  # so no checkpoint holds it
    evaluates_in_batches: ClassVar = False  # whether it has `announce_inputs`
    trace_decay_rate = Real()  # γλ, or NaN where the method does not set it
    last_decay = Real()  # the `decay` that `accumulate` or `replace` was last given
    normalizes = Flag()  # whether the head has observation statistics
    scales_rewards = Flag()  # whether the head has a reward scale
    is_binary = Flag()  # whether the head is linear in binary features
    has_buffers = StaticFlag()  # whether the optimizer has any, whose update may need `trace_decay_rate`
    has_remainders = StaticFlag()  # whether those include the remainders of compensated visit counts
    divergence_detector: DivergenceDetector
    optimizer: UpdateRule
    indices: Any  # filled by `features`
    amounts: FloatArray

    # For methods

    def values(self, obs: FloatArray) -> FloatArray:
        """The head's outputs as numbers, so no gradient flows through them. Valid until the next call."""
        raise NotImplementedError

    def value(self, obs: FloatArray, action: int) -> float:
        """`values(obs)[action]`."""
        values = self.values(obs)
        if not 0 <= action < len(values):
            raise ValueError("The action is out of range for this head.")
        return float(values[action])

    def accumulate(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        """z = decay·z + weight·∇q(obs, action). Returns q(obs, action)."""
        raise NotImplementedError

    def replace(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        """z = weight at the active features, and decay·z elsewhere. Returns q(obs, action)."""
        raise NotImplementedError

    def overlap(self, obs: FloatArray, action: int) -> float:
        """Σ lr·z·∇q(obs, action)."""
        raise NotImplementedError

    def correct(self, obs: FloatArray, action: int, amount: float) -> None:
        """Adds amount·∇q(obs, action) to the next update. Read no value between this and `apply`."""
        raise NotImplementedError

    def apply(self, error: float) -> None:
        """One optimizer step with grad = −(error·z + corrections)."""
        self.divergence_detector.check_finite(error)
        self.optimizer.update(self, error / self.unit())

    def clear(self) -> None:
        """z = 0."""
        raise NotImplementedError

    def copy_weights(self, source: Ops) -> None:
        """Copies the parameters and buffers of the head of `source`, which has the same architecture."""
        raise NotImplementedError

    # For linear methods that keep their own state per weight

    def features(self, obs: FloatArray, action: int) -> int:
        """Puts the nonzero entries of ∇q(obs, action) in `indices` and `amounts`. Returns how many."""
        raise NotImplementedError

    def shift(self, indices: Any, amounts: FloatArray, count: int) -> None:
        """w[indices[k]] += amounts[k] for k below `count`."""
        raise NotImplementedError

    # For optimizers. A backend implements `sum_weight_terms`, and overrides what it can do faster.

    def map_weights(self, rule: Callable[..., Any], *arguments: float) -> float:
        """Calls `rule(p, *arguments)` for every weight, and returns the sum of its results, if it has any.

        `p` has the weight's `w`, `z`, `g` and `lr`, and each of the optimizer's `buffers` by name. The rule
        may assign `w` and the buffers. Below, m is the first buffer, and d = sqrt(m / correction) + eps.
        """
        return self.sum_weight_terms(rule, *arguments)[0]

    def sum_weight_terms(self, rule: Callable[..., Any], *arguments: float) -> tuple[float, float]:
        """`map_weights` for a rule that returns two terms. Returns both sums."""
        raise NotImplementedError

    def get_trace_decay(self) -> float:
        """γλ of the current step, without importance ratios or cuts: the time scale of the trace."""
        return min(self.last_decay if math.isnan(self.trace_decay_rate) else self.trace_decay_rate, 1.0)

    def move(self, amount: float) -> None:
        """w += lr·(amount·z + corrections)."""
        raise NotImplementedError

    def trace_size(self) -> float:
        """Σ lr·|z|."""
        return self.map_weights(weight_rules.get_trace_size)

    def average_squares(self, beta: float) -> None:
        """m = beta·m + (1 − beta)·g²."""
        self.map_weights(weight_rules.average_square, beta)

    def scaled_squares(self, correction: float, eps: float) -> tuple[float, float]:
        """Σ g²/d and Σ z²/d."""
        return self.sum_weight_terms(weight_rules.get_scaled_squares, correction, eps)

    def move_scaled(self, amount: float, correction: float, eps: float) -> None:
        """w += lr·amount·z/d."""
        self.map_weights(weight_rules.move_scaled, amount, correction, eps)

    def count_visit(self) -> float:
        """m += g. Returns Σ g."""
        if self.has_remainders:
            return self.map_weights(weight_rules.count_visit_compensated)
        return self.map_weights(weight_rules.count_visit)

    def move_per_visit(self, amount: float) -> None:
        """w += lr·amount·z/m, where m is not 0."""
        if self.has_remainders:
            self.map_weights(weight_rules.move_per_visit_compensated, amount)
        else:
            self.map_weights(weight_rules.move_per_visit, amount)

    # For the head's statistics

    def track_observation(self, obs: FloatArray) -> None:
        """Adds `obs` to the head's observation statistics, if it keeps any."""

    def track_return(self, discounted_return: float) -> None:
        """Adds a return to the head's reward scale, if it has one."""

    def unit(self) -> float:
        """The head's reward scale. Gradients and errors reach the optimizer divided by it."""
        return 1.0

    # For backends that defer work

    def expect(self, obs: FloatArray, next_obs: FloatArray) -> None:
        """A hint that both are about to be evaluated, which may be faster together."""

    def open(self) -> None:
        """Called after other Python code has run, which may have changed the weights."""

    def close(self) -> None:
        """Called before other Python code runs: brings the weights and traces up to date."""


class PlainSGD(Struct):
    """torch.optim.SGD with no option on."""

    def update(self, ops: Ops, error: float) -> None:
        ops.move(error)
