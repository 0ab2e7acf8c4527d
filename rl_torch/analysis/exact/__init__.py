"""Exact values for environments with a transition table, by sparse linear solves.

Time limits are ignored, since every method bootstraps at a truncation. A policy is `None` (uniform over the
allowed actions), an array of probabilities, an object with such an array as its `table`, or a deterministic
callable. Equation numbers are those of Sutton and Barto, 2nd edition.
"""

import numpy as np
import torch
from torch import nn

from rl_torch.analysis.exact.chain import Chain, Weighting, require_defined
from rl_torch.analysis.exact.policies import Policy, Task, as_table, compute_probabilities
from rl_torch.analysis.exact.subspace import LinearSubspace, compute_head_values
from rl_torch.core.structs import FloatArray
from rl_torch.core.validation import check_number

__all__ = [
    "RootValueError",
    "action_values",
    "best_fit",
    "differential_action_values",
    "differential_values",
    "optimal_action_values",
    "policy_table",
    "projected_bellman_error",
    "reward_rate",
    "root_value_error",
    "state_action_distribution",
    "state_distribution",
    "state_values",
    "td_fixed_point",
]
ROUNDING_TOLERANCE = 1e-11  # a relative difference that a solve's rounding can explain


def policy_table(env: Task, policy: Policy) -> FloatArray:
    """π(a|s) of `policy` in `env`, of shape (n_states, n_actions)."""
    return compute_probabilities(as_table(env), policy)


def state_values(env: Task, policy: Policy, gamma: float) -> FloatArray:
    """v_π of `policy` in `env` with `gamma`: the solution of the Bellman equation v = r + γPv (3.14).

    With γ=1 a state has no value if its episode may never end. That raises if the policy can reach such a
    state from the start, and gives NaN for that state otherwise.
    """
    return Chain(env, policy).compute_values(gamma)


def action_values(env: Task, policy: Policy, gamma: float) -> FloatArray:
    """q_π(s, a) = E[R + γv_π(S')] (4.6) of `policy` in `env` with `gamma`, as (n_states, n_actions)."""
    chain = Chain(env, policy)
    return chain.compute_action_values(chain.compute_values(gamma), gamma)


def optimal_action_values(env: Task, gamma: float) -> FloatArray:
    """q* of `env` with `gamma`, by policy iteration (section 4.3) over the allowed actions.

    With γ=1 it is the best among the policies that end the episode, and the uniform policy must be one.
    """
    table = as_table(env)
    policy = compute_probabilities(table, None)
    while True:
        q = action_values(table, policy, gamma)
        masked_values = np.where(table.mask > 0, q, -np.inf)
        # Switching on a tie could cycle, or replace a terminating action by an infinite loop of equal value.
        margin = ROUNDING_TOLERANCE * np.nanmax(np.abs(q))
        is_improved = masked_values.max(axis=1) > (policy * q).sum(axis=1, where=policy > 0) + margin
        if not is_improved.any():
            return q
        policy[is_improved] = np.eye(table.n_actions)[masked_values[is_improved].argmax(axis=1)]


def state_distribution(env: Task, policy: Policy) -> FloatArray:
    """μ, the long-run fraction of steps that `policy` takes from each state of `env`.

    In an episodic task that is the fraction of an episode's visits (9.2 and 9.3), and in a continuing task
    the stationary distribution (10.8).
    """
    return Chain(env, policy).distribution


def state_action_distribution(env: Task, policy: Policy) -> FloatArray:
    """μ(s)π(a|s) of `policy` in `env`, of shape (n_states, n_actions)."""
    return Chain(env, policy).compute_pair_weights("on_policy")


def reward_rate(env: Task, policy: Policy) -> float:
    """r(π), the average reward per step of `policy` in the continuing task `env` (10.6)."""
    return Chain(env, policy).compute_reward_rate()


def differential_values(env: Task, policy: Policy) -> FloatArray:
    """The solution of v = r − r(π) + Pv (section 10.3) for `policy` in `env`, with mean 0 under μ."""
    return Chain(env, policy).compute_differential_values()


def differential_action_values(env: Task, policy: Policy) -> FloatArray:
    """q(s, a) = E[R − r(π) + v(S')] (section 10.3), with v from `differential_values(env, policy)`."""
    chain = Chain(env, policy)
    values = chain.compute_differential_values()
    return chain.compute_action_values(values, gamma=1) - chain.compute_reward_rate()


class RootValueError:
    """√VE (9.1) as a function of a head. The true values are solved once, so a call is one forward pass.

    A head with one output is compared with `state_values(env, policy, gamma)`, and one with an output per
    action with `action_values`. `weighting` is:

    - "on_policy": μ(s)π(a|s).
    - "uniform": equal over the states in which the task requires an action, and their allowed actions.
    - An array over states, or over states and actions, such as a behaviour policy's distribution.
    """

    def __init__(
        self, env: Task, policy: Policy, gamma: float, *, weighting: Weighting = "on_policy"
    ) -> None:
        chain = Chain(env, policy)
        self._v = chain.compute_values(gamma)
        self._q = chain.compute_action_values(self._v, gamma)
        self._weights = chain.compute_pair_weights(weighting)

    def __call__(self, head: nn.Module) -> float:
        estimates = compute_head_values(head, *self._q.shape)
        reference_values, weights = self._q, self._weights
        if estimates.shape[1] == 1:
            reference_values, weights = self._v[:, None], weights.sum(axis=1, keepdims=True)
        has_weight = weights > 0
        errors = require_defined(reference_values[has_weight]) - estimates[has_weight]
        return float(np.sqrt(weights[has_weight] @ errors**2))


def root_value_error(
    env: Task, head: nn.Module, policy: Policy, gamma: float, *, weighting: Weighting = "on_policy"
) -> float:
    """√VE (9.1) of any `head`. `RootValueError` takes the other arguments, and is faster for repeated use."""
    return RootValueError(env, policy, gamma, weighting=weighting)(head)


def best_fit(
    env: Task, head: nn.Module, policy: Policy, gamma: float, *, weighting: Weighting = "on_policy"
) -> torch.Tensor:
    """The weights of a linear `head` that minimise VE (9.1), where gradient Monte Carlo converges.

    The result has the shape and dtype of `head.weight`, which is not modified. Among equal fits it has the
    least norm, as SGD from zero does. `env`, `policy`, `gamma` and `weighting` are as in `RootValueError`.
    """
    subspace = LinearSubspace(Chain(env, policy), head, gamma, weighting)
    return subspace.compute_weight(subspace.project_returns(subspace.zeros, lam=1))


def td_fixed_point(
    env: Task,
    head: nn.Module,
    policy: Policy,
    gamma: float,
    *,
    lam: float = 0.0,
    weighting: Weighting = "on_policy",
) -> torch.Tensor:
    """The weights of a linear `head` at which the expected TD(λ) or SARSA(λ) update is 0 (9.12 for λ=0).

    These are the weights whose values equal the projection of their own expected λ-returns. Weighted by a
    behaviour policy's distribution it is the off-policy fixed point, which TD itself may not converge to.
    `lam` is λ. The other arguments and the result are as in `best_fit`.
    """
    check_number("lam", lam, 0, 1)
    subspace = LinearSubspace(Chain(env, policy), head, gamma, weighting)
    from_rewards = subspace.project_returns(subspace.zeros, lam)
    from_estimates = subspace.project_returns(subspace.compute_basis_values(), lam, with_rewards=False)
    try:
        coordinates = np.linalg.solve(np.eye(len(from_estimates)) - from_estimates, from_rewards)
    except np.linalg.LinAlgError:
        raise ValueError("TD has no single fixed point with these features and this weighting.") from None
    return subspace.compute_weight(coordinates)


def projected_bellman_error(
    env: Task, head: nn.Module, policy: Policy, gamma: float, *, weighting: Weighting = "on_policy"
) -> float:
    """√PBE (11.22) of a linear `head`, its projected Bellman error. The arguments are those of `best_fit`."""
    subspace = LinearSubspace(Chain(env, policy), head, gamma, weighting)
    estimates = compute_head_values(head, *subspace.chain.policy.shape)[..., None]
    errors = subspace.project_returns(estimates, lam=0) - subspace.project_values(estimates)
    return float(np.linalg.norm(errors))
