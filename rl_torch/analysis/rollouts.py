"""Estimates true values by simulation, for environments that have no transition table."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.utils import EzPickle
from numpy.typing import NDArray

from rl_torch.core import spaces
from rl_torch.core.randomness import Generator, find_generators, seed_generator
from rl_torch.core.validation import check_counts, check_number
from rl_torch.envs.compiled.selection import get_layers
from rl_torch.envs.table import TRANSPARENT_WRAPPERS
from rl_torch.policies import FixedPolicy, Uniform

Env = gym.Env[Any, Any]
SampledPolicy = Callable[[Any], Any] | FixedPolicy | Uniform | None

NEGLIGIBLE_DISCOUNT = 1e-4  # a rollout stops here, which biases its return by this fraction of a value
SAMPLING_FRACTION = 0.1  # of the step budget, spent on finding the states to evaluate
MIN_ROLLOUTS = 2  # the fewest that give a standard error

# Copies omit these, which would write videos, open windows, or only cost time.
OMITTED_WRAPPERS = tuple(cls for cls in TRANSPARENT_WRAPPERS if cls is not wrappers.TimeLimit)


@dataclass(frozen=True, eq=False)
class SampledValues:
    """Monte Carlo estimates at states drawn from the on-policy distribution, one entry per state."""

    observations: list[Any]
    values: NDArray[np.float64]  # the mean return of the state's rollouts
    standard_errors: NDArray[np.float64]  # of `values`
    actions: list[Any]  # one action that the policy chose there
    action_values: NDArray[np.float64]  # the mean return of the rollouts that began with it: noisier
    rollouts: int  # per state; fewer than requested if the budget ran out
    steps: int  # environment steps spent in all


def sample_values(
    env: Env,
    policy: SampledPolicy,
    gamma: float,
    *,
    states: int = 32,
    rollouts: int = 16,
    seed: int = 0,
    max_steps: int = 100_000,
) -> SampledValues:
    """Estimates v_π(s) = E[Σ γᵗRₜ₊₁ | S₀ = s] (Sutton and Barto, equation 3.12) at on-policy states.

    Raises `ValueError` if `env` cannot be copied with its state, or `max_steps` allows under two rollouts.

    Args:
        env: The environment. Only copies of it are stepped.
        policy: None (uniform), a `FixedPolicy`, or a function `obs -> action`.
        gamma: The discount γ.
        states: The number of states, drawn at random from a trajectory of `policy`.
        rollouts: The maximum number of rollouts from each state, which are reseeded and have no time limit.
        seed: The seed of the trajectory and the rollouts.
        max_steps: The maximum total number of environment steps.
    """
    if not isinstance(env, gym.Env):
        raise ValueError(f"sample_values needs a single gymnasium.Env, got {type(env).__name__}.")
    if not (policy is None or callable(policy) or type(policy) in (Uniform, FixedPolicy)):
        expected = "None, a Uniform, a FixedPolicy or a callable obs -> action"
        raise ValueError(f"policy must be {expected}, got {type(policy).__name__}.")
    check_number("gamma", gamma, 0, 1)
    check_counts(states=states, max_steps=max_steps)
    check_counts(MIN_ROLLOUTS, rollouts=rollouts)

    simulator = _Simulator(env, policy, gamma, seed, max_steps)
    rounds: list[list[tuple[Any, float]]] = []
    try:
        starts = simulator.sample_states(states, steps=max(states, int(SAMPLING_FRACTION * max_steps)))
        while len(rounds) < rollouts:
            rounds.append([simulator.run_rollout(start) for start in starts])
    except _BudgetExhaustedError:
        if len(rounds) < MIN_ROLLOUTS:
            failure = (
                f"max_steps={max_steps} ran out before {MIN_ROLLOUTS} rollouts from each of {states} states"
            )
            cause = f"episodes are too long, or never end, for returns with gamma={gamma}"
            raise ValueError(f"{failure}: {cause}. Lower gamma or states, or raise max_steps.") from None

    returns = np.array([[discounted_return for _, discounted_return in row] for row in rounds])
    if not np.isfinite(returns).all():
        raise ValueError("The returns are undefined: the environment gave a reward that is not finite.")
    actions = [action for action, _ in rounds[0]]
    is_same = [[_are_actions_equal(a, b) for (a, _), b in zip(row, actions, strict=True)] for row in rounds]
    observations, values = [start.obs for start in starts], returns.mean(axis=0)
    errors = returns.std(axis=0, ddof=1) / np.sqrt(len(rounds))
    action_values = np.average(returns, axis=0, weights=is_same)
    return SampledValues(observations, values, errors, actions, action_values, len(rounds), simulator.steps)


def record_trajectory(env: Env, policy: SampledPolicy, step_count: int) -> list[tuple[Any, float]]:
    """The observations and rewards of a seeded copy of `env`. They change only if it or `policy` does."""
    return _Simulator(env, policy, gamma=1, seed=0, max_steps=step_count).record_trajectory()


class _Snapshot(NamedTuple):
    env: Env
    obs: Any
    info: dict[str, Any]


class _BudgetExhaustedError(Exception):
    """The step budget is spent."""


class _Simulator:
    """Runs a policy on copies of an environment, within a budget of steps."""

    def __init__(self, env: Env, policy: SampledPolicy, gamma: float, seed: int, max_steps: int) -> None:
        self.policy, self.gamma, self.max_steps, self.steps = policy, gamma, max_steps, 0
        self.rng = np.random.default_rng(seed)
        self.env = self._copy_env(_remove_wrappers(env, OMITTED_WRAPPERS))
        if self.env.unwrapped.render_mode == "human":
            self.env.unwrapped.render_mode = None
        self.action_space = copy.deepcopy(env.action_space)
        self.action_space.seed(self._draw_seed())

    def sample_states(self, count: int, steps: int) -> list[_Snapshot]:
        """Snapshots at `count` of the first `steps` steps. The time limit applies, as it does in training."""
        step_indices = set(self.rng.choice(steps, size=count, replace=False).tolist())
        snapshots = []
        obs, info = self.env.reset(seed=self._draw_seed())
        for step_index in range(max(step_indices) + 1):
            if step_index in step_indices:
                env = self._copy_env(_remove_wrappers(self.env, (wrappers.TimeLimit,)))
                snapshots.append(_Snapshot(env, copy.deepcopy(obs), copy.deepcopy(info)))
            obs, _, terminated, truncated, info = self._take_step(self.env, self._select_action(obs, info))
            if terminated or truncated:
                obs, info = self.env.reset()
        return snapshots

    def record_trajectory(self) -> list[tuple[Any, float]]:
        # The seeds of a copy depend on how many generators it has, and Gymnasium creates some lazily.
        for generator in (self.rng, *find_generators({"env": self.env, "space": self.action_space}).values()):
            seed_generator(generator, 0)
        trajectory = []
        obs, info = self.env.reset(seed=0)
        while self.steps < self.max_steps:
            action = self._select_action(obs, info)
            obs, reward, terminated, truncated, info = self._take_step(self.env, action)
            trajectory.append((copy.deepcopy(obs), float(reward)))
            if terminated or truncated:
                obs, info = self.env.reset()
        return trajectory

    def run_rollout(self, start: _Snapshot) -> tuple[Any, float]:
        """The first action and the discounted return."""
        env = self._copy_env(start.env)
        action = self._select_action(copy.deepcopy(start.obs), start.info)
        first_action = copy.deepcopy(action)
        discounted_return, discount = 0.0, 1.0
        while True:
            obs, reward, terminated, truncated, info = self._take_step(env, action)
            discounted_return += discount * float(reward)
            discount *= self.gamma
            if terminated or discount < NEGLIGIBLE_DISCOUNT:
                return first_action, discounted_return
            if truncated:
                failure = f"The returns are undefined: {type(env.unwrapped).__name__} truncates its episodes"
                detail = "by other means than a TimeLimit wrapper, so they cannot be followed to the end."
                raise ValueError(f"{failure} {detail}")
            action = self._select_action(obs, info)

    def _select_action(self, obs: Any, info: dict[str, Any]) -> Any:
        if callable(self.policy):
            return self.policy(obs)
        mask = spaces.get_action_mask(obs, info)
        if isinstance(self.policy, FixedPolicy):
            action_count = self.policy.rows.shape[1]
            state = obs if len(self.policy.rows) > 1 else 0
            probabilities = self.policy.probabilities(np.zeros(action_count), mask, state)
            index = self.rng.choice(action_count, p=probabilities)
            return int(getattr(self.action_space, "start", 0) + index)
        if isinstance(self.action_space, gym.spaces.Discrete):
            return int(self.action_space.sample(None if mask is None else np.asarray(mask, dtype=np.int8)))
        return self.action_space.sample(mask)

    def _take_step(self, env: Env, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.steps == self.max_steps:
            raise _BudgetExhaustedError
        self.steps += 1
        return env.step(action)

    def _copy_env(self, env: Env) -> Env:
        """A copy in the same state, in which every random generator has a new seed."""
        failure = f"{type(env.unwrapped).__name__} cannot be copied with its state"
        if any(isinstance(e, EzPickle) and not hasattr(e, "__deepcopy__") for e in get_layers(env)):
            hint = "Give it a __deepcopy__ method."
            raise ValueError(f"{failure}: EzPickle keeps only the constructor's arguments. {hint}")
        # Stepping changes neither of these, and copying them would take longer than most rollouts.
        constants = (env.unwrapped.spec, vars(env.unwrapped).get("P"))
        memo: dict[int, Any] = {id(part): part for part in constants if not isinstance(part, np.ndarray)}
        try:
            env_copy = copy.deepcopy(env, memo)
        except Exception as error:
            raise ValueError(f"{failure}: {error}") from error
        for part in memo.values():
            if isinstance(part, Generator):
                seed_generator(part, self._draw_seed())
        return env_copy

    def _draw_seed(self) -> int:
        return int(self.rng.integers(2**32))


def _remove_wrappers(env: Env, wrapper_types: tuple[type, ...]) -> Env:
    """The same innermost environment, under shallow copies of its wrappers, except for `wrapper_types`."""
    if not isinstance(env, gym.Wrapper):
        return env
    inner = _remove_wrappers(env.env, wrapper_types)
    if isinstance(env, wrapper_types):
        return inner
    wrapper = copy.copy(env)
    wrapper.env = inner
    return wrapper


def _are_actions_equal(action: Any, other: Any) -> bool:
    if isinstance(action, dict):
        return all(_are_actions_equal(action[key], other[key]) for key in action)
    if isinstance(action, tuple):
        return all(map(_are_actions_equal, action, other, strict=False))
    return np.array_equal(action, other)
