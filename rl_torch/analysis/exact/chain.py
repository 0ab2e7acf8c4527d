"""The Markov reward process of a policy, and its sparse solves."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rl_torch.analysis.exact.policies import Policy, Task, as_table, compute_probabilities
from rl_torch.analysis.exact.solver import SparseArray, load_sparse, solve_system
from rl_torch.core.structs import FloatArray
from rl_torch.core.validation import check_number

BoolArray = NDArray[np.bool_]
Weighting = Literal["on_policy", "uniform"] | ArrayLike

ANCHOR_SEARCH_STEPS = 200


class Chain:
    """The Markov reward process of `policy` in `env`. Its matrices omit the terminating transitions."""

    def __init__(self, env: Task, policy: Policy) -> None:
        self.table = table = as_table(env)
        self.policy = compute_probabilities(table, policy)
        n_states, n_pairs = table.n_states, self.policy.size

        def compute_expectation(outcome: NDArray[Any]) -> FloatArray:
            return np.add.reduceat(table.probability * outcome, table.first[:-1]).reshape(self.policy.shape)

        self.pair_rewards = compute_expectation(table.reward)
        self.rewards = (self.policy * self.pair_rewards).sum(axis=1)
        self.end_probability = (self.policy * compute_expectation(table.terminated)).sum(axis=1)

        continuing = (table.probability * ~table.terminated, table.next_state, table.first)
        self.pair_transitions = load_sparse().csr_array(continuing, shape=(n_pairs, n_states), copy=True)
        self.pair_transitions.eliminate_zeros()
        pairs = np.flatnonzero(self.policy)
        selection = (self.policy.flat[pairs], (pairs // table.n_actions, pairs))
        policy_matrix = load_sparse().csr_array(selection, shape=(n_states, n_pairs))
        self.transitions = policy_matrix @ self.pair_transitions

    @cached_property
    def is_reachable(self) -> BoolArray:
        """The states that the policy can reach from the start."""
        return _find_reachable(self.transitions, self.table.start > 0)

    @cached_property
    def surely_terminates(self) -> BoolArray:
        return self._find_absorbed_states(self.end_probability > 0)

    @cached_property
    def distribution(self) -> FloatArray:
        # One extra state stands for the reset, which makes an episodic task a continuing one.
        blocks = [[self.transitions, self.end_probability[:, None]], [self.table.start[None], None]]
        with_reset = load_sparse().block_array(blocks, format="csr")
        recurrent = _find_recurrent_class(with_reset, np.append(self.is_reachable, False))
        fractions, closed = np.zeros(len(recurrent)), with_reset[recurrent][:, recurrent]
        anchor = closed.shape[0] - 1 if recurrent[-1] else _find_frequent_state(closed)
        fractions[recurrent] = _solve_stationary(closed, anchor)
        return fractions[:-1] / fractions[:-1].sum()

    def check_discount(self, gamma: float) -> None:
        check_number("gamma", gamma, 0, 1)
        if gamma == 1 and (never_ends := self.is_reachable & ~self.surely_terminates).any():
            cause = f"from state {never_ends.argmax()} the episode may never end"
            hint = "Use gamma < 1, or differential values for a continuing task."
            raise ValueError(f"With gamma=1 the values are undefined: {cause}. {hint}")

    def compute_values(self, gamma: float) -> FloatArray:
        self.check_discount(gamma)
        return self.compute_discounted_sums(self.rewards, gamma)

    def compute_discounted_sums(self, rewards: FloatArray, discount: float) -> FloatArray:
        """(I − discount·P)⁻¹ rewards: each column's expected discounted sum, or NaN where it has none."""
        is_defined = self.surely_terminates if discount == 1 else np.ones(self.table.n_states, dtype=bool)
        sums = np.full(rewards.shape, np.nan)
        sums[is_defined] = _sum_series(discount * self.transitions, is_defined, rewards)
        return sums

    def compute_action_values(self, values: FloatArray, gamma: float) -> FloatArray:
        """E[R + γ·values(S')] for every state and action."""
        return self.pair_rewards + gamma * (self.pair_transitions @ values).reshape(self.policy.shape)

    def compute_reward_rate(self) -> float:
        if (ends := self.is_reachable & (self.end_probability > 0)).any():
            requirement = "The reward rate and differential values need a continuing task"
            raise ValueError(f"{requirement}, but the episode can end in state {ends.argmax()}.")
        return float(self.distribution @ self.rewards)

    def compute_differential_values(self) -> FloatArray:
        differential_rewards = self.rewards - self.compute_reward_rate()
        # Summing them until the most frequent state is reached gives values relative to that state's.
        is_anchor = np.arange(self.table.n_states) == self.distribution.argmax()
        may_terminate = _find_reachable(self.transitions.T, self.end_probability > 0)
        is_defined = self._find_absorbed_states(is_anchor) & ~may_terminate
        others = is_defined & ~is_anchor
        values = np.where(is_defined, 0.0, np.nan)
        values[others] = _sum_series(self.transitions, others, differential_rewards)
        return values - self.distribution[is_defined] @ values[is_defined]

    def compute_pair_weights(self, weighting: Weighting) -> FloatArray:
        """A weighting as a distribution over states and actions."""
        if not isinstance(weighting, str):
            weights = np.asarray(weighting, dtype=np.float64)
        elif weighting == "on_policy":
            weights = self.distribution
        elif weighting == "uniform":
            uniform_chain = Chain(self.table, None)
            weights = uniform_chain.is_reachable[:, None] * uniform_chain.policy
        else:
            raise ValueError(f"weighting must be 'on_policy', 'uniform' or an array, got {weighting!r}.")
        if weights.shape == self.rewards.shape:
            weights = weights[:, None] * self.policy
        if weights.shape != self.policy.shape:
            shapes = f"{self.rewards.shape} or {self.policy.shape}"
            raise ValueError(f"weighting must have shape {shapes}, got {weights.shape}.")
        if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise ValueError("weighting must be finite, not negative, and positive somewhere.")
        return weights / weights.sum()

    def _find_absorbed_states(self, targets: BoolArray) -> BoolArray:
        """The states from which the chain reaches `targets` with probability 1."""
        is_trapped = ~_find_reachable(self.transitions.T, targets)
        return ~_find_reachable(self.transitions.T, is_trapped)


def _sum_series(transitions: SparseArray, states: BoolArray, terms: FloatArray) -> FloatArray:
    """(I − P)⁻¹ `terms`, with `transitions` and `terms` restricted to `states`."""
    return solve_system(load_sparse().identity(states.sum()) - transitions[states][:, states], terms[states])


def _find_reachable(graph: SparseArray, sources: BoolArray) -> BoolArray:
    if not sources.any():
        return sources
    graph = load_sparse().csr_matrix(graph)
    return np.isfinite(load_sparse().csgraph.dijkstra(graph, indices=np.flatnonzero(sources), min_only=True))


def _find_recurrent_class(graph: SparseArray, is_reachable: BoolArray) -> BoolArray:
    """The states that the chain returns to with probability 1."""
    _, labels = load_sparse().csgraph.connected_components(graph, connection="strong")
    origins, destinations = (labels[states] for states in graph.nonzero())
    closed = np.setdiff1d(labels[is_reachable], origins[origins != destinations])
    if len(closed) > 1:
        cause = f"it stays in a random one of {len(closed)} separate sets of states"
        raise ValueError(f"The policy has no single long-run distribution: {cause}.")
    return labels == closed[0]


def _find_frequent_state(transitions: SparseArray) -> int:
    size = transitions.shape[0]
    estimate = np.full(size, 1 / size)
    for _ in range(ANCHOR_SEARCH_STEPS):
        estimate = (estimate + estimate @ transitions) / 2
    return int(estimate.argmax())


def _solve_stationary(transitions: SparseArray, anchor: int) -> FloatArray:
    """The solution of μP = μ, from the expected visits to each state between two visits to `anchor`.

    A rarely visited `anchor` makes the system nearly singular. Adding Σμ = 1 instead makes its factors dense.
    """
    visits = np.ones(transitions.shape[0])
    others = np.arange(len(visits)) != anchor
    visits[others] = _sum_series(transitions.T, others, transitions[[anchor]].toarray()[0])
    return (visits / visits.sum()).clip(min=0)


def require_defined(values: FloatArray) -> FloatArray:
    if np.isnan(values).any():
        cause = "with gamma=1, the episode may never end from some of its states"
        hint = "Use gamma < 1 or weighting='on_policy'."
        raise ValueError(f"The weighting counts values that are undefined: {cause}. {hint}")
    return values
