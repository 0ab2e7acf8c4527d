"""Finite Markov decision processes as flat arrays, and the environment that samples from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from numpy.typing import ArrayLike, NDArray

from rl_torch.core.digest import compute_digest
from rl_torch.core.validation import check_counts

Outcome = tuple[float, int, float, bool]  # probability, next state, reward, terminated
Outcomes = Mapping[int, Mapping[int, Sequence[Outcome]]] | Sequence[Sequence[Sequence[Outcome]]]

SUM_TOLERANCE = 1e-6  # loose enough for probabilities that were once float32

# Wrappers that pass observations, actions, rewards and terminations through unchanged.
TRANSPARENT_WRAPPERS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
)

_DTYPES: dict[str, type] = {
    "first": np.int64,
    "probability": np.float64,
    "next_state": np.int64,
    "reward": np.float64,
    "terminated": np.bool_,
    "start": np.float64,
    "mask": np.float64,
}


@dataclass(frozen=True, eq=False, repr=False)
class TransitionTable:
    """The dynamics p(s', r | s, a) of a finite task. Sutton and Barto, equation 3.2.

    With `pair = s * n_actions + a`, the outcomes of (s, a) are entries `first[pair]:first[pair + 1]` of
    `probability`, `cumulative`, `next_state`, `reward` and `terminated`. `cumulative` is derived: the
    running sum of `probability` within each pair. `start` is the distribution of the first state, and
    `mask[s, a]` is 1 where the action is allowed.

    Compiled kernels index with these arrays unchecked, so construction copies and validates them.
    Treat them as immutable afterwards.
    """

    n_states: int
    n_actions: int
    first: NDArray[np.int64]
    probability: NDArray[np.float64]
    cumulative: NDArray[np.float64] = field(init=False)
    next_state: NDArray[np.int64]
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    start: NDArray[np.float64]
    mask: NDArray[np.float64]

    def __post_init__(self) -> None:
        check_counts(n_states=self.n_states, n_actions=self.n_actions)
        vars(self).update(n_states=int(self.n_states), n_actions=int(self.n_actions))
        for name, dtype in _DTYPES.items():
            vars(self)[name] = _copy_losslessly(name, getattr(self, name), dtype)
        self._check_layout()
        vars(self)["cumulative"] = _compute_cumulative(self.probability, self.first)
        self._check_contents()

    @classmethod
    def from_outcomes(cls, P: Outcomes, start: ArrayLike, mask: ArrayLike | None = None) -> Self:
        """Creates a table from `P[s][a] = [(probability, next_state, reward, terminated), ...]`."""
        try:
            n_states, n_actions = len(P), len(P[0])
            if any(len(P[s]) != n_actions for s in range(n_states)):
                raise ValueError("the states differ in their numbers of actions")
            pairs = [P[s][a] for s in range(n_states) for a in range(n_actions)]
            probability, next_state, reward, terminated = map(np.array, zip(*chain(*pairs), strict=True))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                "P[s][a] must list (probability, next_state, reward, terminated) for every state and "
                f"action, both counted from 0: {error!r}"
            ) from error
        first, start = np.cumsum([0, *map(len, pairs)]), np.asarray(start)
        mask = np.ones((n_states, n_actions)) if mask is None else np.asarray(mask)
        return cls(n_states, n_actions, first, probability, next_state, reward, terminated, start, mask)

    @classmethod
    def of(cls, env: gym.Env[Any, Any]) -> TransitionTable:
        """The table that describes `env`, apart from its time limit. Raises `ValueError` if none does."""
        if not isinstance(env, gym.Env):
            raise ValueError(f"A transition table needs a single gymnasium.Env, got {type(env).__name__}.")
        inner: Any = env.unwrapped
        name = inner.spec.id if inner.spec else type(inner).__name__
        is_tabular = isinstance(inner, TabularEnv)
        if not is_tabular and not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
            raise ValueError(f"{name} has no transition table: it lacks P or initial_state_distrib.")
        prefix = f"The transition table of {name} does not describe it"
        for mismatch in _find_table_mismatches(env):
            raise ValueError(f"{prefix}: {mismatch}.")
        if is_tabular:
            return inner.table

        has_mask = callable(getattr(inner, "action_mask", None))
        mask = [inner.action_mask(s) for s in range(len(inner.P))] if has_mask else None
        table = cls.from_outcomes(inner.P, inner.initial_state_distrib, mask)
        spaces = (gym.spaces.Discrete(table.n_states), gym.spaces.Discrete(table.n_actions))
        if (inner.observation_space, inner.action_space) != spaces:
            raise ValueError(
                f"{prefix}: P has {table.n_states} states and {table.n_actions} actions, but the spaces are "
                f"{inner.observation_space} and {inner.action_space}."
            )
        return table

    def get_outcomes(self, state: int, action: int) -> list[Outcome]:
        """The (probability, next state, reward, terminated) tuples of one state and action."""
        pair = state * self.n_actions + action
        entries = slice(self.first[pair], self.first[pair + 1])
        columns = (self.probability, self.next_state, self.reward, self.terminated)
        return list(zip(*(column[entries].tolist() for column in columns), strict=True))

    def compute_digest(self) -> str:
        """Equal for tables with equal contents."""
        return compute_digest(*(getattr(self, name) for name in _DTYPES))

    def __repr__(self) -> str:
        return f"TransitionTable({self.n_states} states, {self.n_actions} actions, {self.first[-1]} outcomes)"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # immutable, so copies of an environment share it

    def _check_layout(self) -> None:
        self._check_shape("first", (self.n_states * self.n_actions + 1,))
        self._check_shape("start", (self.n_states,))
        self._check_shape("mask", (self.n_states, self.n_actions))
        if self.first[0] != 0:
            raise ValueError(f"first must begin at 0, got {self.first[0]}.")
        self._check_pairs(self.first[1:] > self.first[:-1], "has no outcomes: first must increase")
        for name in ("probability", "next_state", "reward", "terminated"):
            self._check_shape(name, (int(self.first[-1]),))

    def _check_contents(self) -> None:
        in_range = (self.next_state >= 0) & (self.next_state < self.n_states)
        self._check_outcomes(in_range, f"has a next state outside 0..{self.n_states - 1}")
        self._check_outcomes(np.isfinite(self.reward), "has a reward that is not finite")
        self._check_outcomes(self.probability >= 0, "has a negative or NaN probability")
        totals = self.cumulative[self.first[1:] - 1]
        self._check_pairs(np.abs(totals - 1) <= SUM_TOLERANCE, "has probabilities that do not sum to 1")
        self._check_pairs(np.isin(self.mask, (0, 1)).ravel(), "has a mask that is neither 0 nor 1")
        if not self.mask.any(axis=1).all():
            raise ValueError(f"The mask allows no action in state {self.mask.any(axis=1).argmin()}.")
        if not ((self.start >= 0).all() and abs(self.start.sum() - 1) <= SUM_TOLERANCE):
            raise ValueError("start must hold probabilities that are not negative and sum to 1.")

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if getattr(self, name).shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {getattr(self, name).shape}.")

    def _check_outcomes(self, is_valid: NDArray[np.bool_], problem: str) -> None:
        self._check_pairs(np.logical_and.reduceat(is_valid, self.first[:-1]), problem)

    def _check_pairs(self, is_valid: NDArray[np.bool_], problem: str) -> None:
        if not is_valid.all():
            state, action = divmod(int(is_valid.argmin()), self.n_actions)
            raise ValueError(f"Action {action} in state {state} {problem}.")


class TabularEnv(gym.Env[int, int]):
    """The environment that `table`, a `TransitionTable`, describes. The observation is the state, `s`.

    Like Gymnasium's toy-text environments, it draws one random number per reset and one per step, even
    where the outcome is certain. A mask is reported in `info["action_mask"]`, and not enforced.
    """

    def __init__(self, table: TransitionTable) -> None:
        if not isinstance(table, TransitionTable):
            raise TypeError(
                f"TabularEnv needs a TransitionTable, got {type(table).__name__}. "
                "Build one with TransitionTable.from_outcomes(P, start)."
            )
        self.table = table
        self.observation_space: gym.Space[Any] = gym.spaces.Discrete(table.n_states)
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(table.n_actions)
        self.s = int(table.start.argmax())
        self._has_mask = not table.mask.all()

    @cached_property
    def P(self) -> dict[int, dict[int, list[Outcome]]]:
        """The table in the toy-text format, for reading: changing it does not change the dynamics."""
        states, actions = range(self.table.n_states), range(self.table.n_actions)
        return {s: {a: self.table.get_outcomes(s, a) for a in actions} for s in states}

    @cached_property
    def initial_state_distrib(self) -> NDArray[np.float64]:
        return self.table.start.copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = self._sample_index(self.table.start.cumsum())
        return self.s, self._get_info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        table = self.table
        if not 0 <= action < table.n_actions or action != int(action):
            raise ValueError(f"The action must be an integer in 0..{table.n_actions - 1}, got {action!r}.")
        pair = self.s * table.n_actions + int(action)
        begin, end = table.first.item(pair), table.first.item(pair + 1)
        outcome = begin + self._sample_index(table.cumulative[begin:end])
        self.s = table.next_state.item(outcome)
        return self.s, table.reward.item(outcome), table.terminated.item(outcome), False, self._get_info()

    def _sample_index(self, cumulative: NDArray[np.float64]) -> int:
        return int((cumulative > self.np_random.random()).argmax())

    def _get_info(self) -> dict[str, Any]:
        return {"action_mask": self.table.mask[self.s].astype(np.int8)} if self._has_mask else {}


def _find_table_mismatches(env: gym.Env[Any, Any]) -> Iterator[str]:
    """Reasons why `env` may behave differently from the table of its innermost environment."""
    while isinstance(env, gym.Wrapper):
        if type(env) not in TRANSPARENT_WRAPPERS:
            yield f"the wrapper {type(env).__name__} may change what it does"
        env = env.env
    if getattr(env, "fickle_passenger", False):
        yield "a fickle passenger changes destination outside P"
    for method in ("step", "reset"):
        owners = [owner for owner in (env, *type(env).__mro__) if owner is not gym.Env]
        if sum(method in vars(owner) for owner in owners) > 1:
            yield f"{type(env).__name__} overrides {method}"


def _copy_losslessly(name: str, values: ArrayLike, dtype: type) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        array: NDArray[Any] = np.array(values, dtype=dtype, order="C")
    if dtype is not np.float64 and not np.array_equal(array, values):
        raise ValueError(f"{name} must hold {array.dtype} values.")
    return array


def _compute_cumulative(probability: NDArray[np.float64], first: NDArray[np.int64]) -> NDArray[np.float64]:
    """`np.cumsum` within each pair. Differences of one global sum would round differently."""
    cumulative = np.empty_like(probability)
    counts = np.diff(first)
    for count in np.unique(counts):
        entries = first[:-1][counts == count, None] + np.arange(count)
        cumulative[entries] = probability[entries].cumsum(axis=1)
    return cumulative
