"""Detects runs that finish without an error but whose scores would mislead."""

import contextlib
import functools
import json
import math
import re
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from rl_torch.core.compat.gymnasium import get_max_episode_steps
from rl_torch.core.digest import compute_digest
from rl_torch.core.structs import FloatArray
from rl_torch.envs.compiled.selection import get_layers, get_time_limits
from rl_torch.envs.table import TRANSPARENT_WRAPPERS, TabularEnv, TransitionTable
from rl_torch.features import OneHot
from rl_torch.heads.linear import has_binary_features
from rl_torch.runtime.recording import diagnostics
from rl_torch.runtime.recording.unfinished_episode import UnfinishedEpisode
from rl_torch.runtime.result import Result

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction

# In steps. Each sample ends a chunk, which costs as much as 500 compiled steps on binary features.
MIN_SAMPLE_INTERVAL, MIN_BINARY_SAMPLE_INTERVAL = 1024, 32_768
MAX_SAMPLE_COUNT, MAX_SAMPLED_NUMBERS = 16, 2**16
BOUND_TOLERANCE = 2  # a valid approximation overshoots the range of the true values by less than this factor
MAX_ARGUMENT_LENGTH = 60
TARGET_HOOKS = ("reward", "next_value", "target", "update", "step")


class RunMonitor:
    """Samples visited observations during a run, and writes notes and summary fields at its end."""

    def __init__(self, interaction: Interaction, result: Result) -> None:
        self.interaction, self.result = interaction, result
        self.env, self.method = interaction.env, interaction.method
        is_binary = has_binary_features(interaction.method.head)
        self.min_interval = MIN_BINARY_SAMPLE_INTERVAL if is_binary else MIN_SAMPLE_INTERVAL
        capacity = min(MAX_SAMPLE_COUNT, MAX_SAMPLED_NUMBERS // max(1, interaction.layout.size))
        self.observations: deque[FloatArray] = deque(maxlen=capacity)

    @functools.cached_property
    def task(self) -> dict[str, Any]:
        return _describe_task(self.env)

    def get_next_sample_step(self) -> int:
        """Two samples for each doubling of the step count, so that a resumed run takes the same ones."""
        steps = self.interaction.progress.steps
        interval = max(self.min_interval, 2 ** steps.bit_length() // 4)
        return (steps // interval + 1) * interval

    def sample_observation(self) -> None:
        self.observations.append(self.method.current_transition.obs.copy())

    def state_dict(self) -> dict[str, Any]:
        return {"observations": [torch.from_numpy(row) for row in self.observations]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.observations.extend(row.numpy() for row in state.get("observations", ()))

    def assess_run(self) -> None:
        """Sets the result's flags, and adds a note for each problem."""
        for note in (*self._check_episodes(), *self._check_estimates()):
            self.result.add_note(note)

    def get_summary_fields(self) -> dict[str, Any]:
        return {
            "total_reward": self.result.total_reward,
            "stuck": self.result.is_stuck,
            "impossible_estimates": self.result.has_impossible_estimates,
            "num_envs": getattr(self.env, "num_envs", 1),
            "has_time_limit": self._is_time_limited(),
            "task": self.task,
        }

    def _is_time_limited(self) -> bool:
        """An environment may also truncate by itself, with no `TimeLimit` wrapper."""
        return has_time_limit(self.env) or bool(self.result.truncated.any())

    def _check_episodes(self) -> Iterator[str]:
        env, method, result = self.env, self.method, self.result
        is_continuing = hasattr(method, "average_reward")
        reward, num_envs = result.total_reward - float(result.returns.sum()), getattr(env, "num_envs", 1)
        is_limited = self._is_time_limited()
        episode = UnfinishedEpisode.from_lengths(result.lengths, result.steps, reward, is_limited, num_envs)
        may_be_stuck = not is_continuing and episode.is_stuck(result.returns)
        result.is_stuck = may_be_stuck and (result.episodes > 0 or _has_terminal_states(env))
        no_episode = f"No episode ended in {result.steps:,} steps"
        if self.interaction.progress.updates == 0:
            yield (
                f"{no_episode}, so {type(method).__name__} never updated and nothing was learned. "
                "Set max_episode_steps, or use a method that bootstraps sooner."
            )
        elif result.episodes == 0 and not is_continuing:
            yield f"{no_episode}, so there are no returns to report."
        elif result.is_stuck:
            yield (
                f"The run is stuck: its last episode has not ended after {episode.step_count:,} steps, "
                "so there is no final_return. Set max_episode_steps."
            )
        elif episode.is_endless and result.episodes:
            yield (
                f"The last episode has not ended after {episode.step_count:,} steps, so final_return "
                f"omits its return so far, {episode.total_reward:,.6g}."
            )

    def _check_estimates(self) -> Iterator[str]:
        method = self.method
        if (bound := self._compute_value_bound()) is None:
            return
        try:
            estimates = self._compute_estimates()
        except Exception:  # a user's head may reject a batch, which must not fail a finished run
            return
        extreme = float(estimates.flat[np.abs(estimates).argmax()])
        initial_magnitude = method.main_estimator.divergence_detector.initial_magnitude
        if not abs(extreme) <= BOUND_TOLERANCE * (bound + initial_magnitude):
            self.result.has_impossible_estimates = True
            yield (
                f"The estimates are impossible: one is {extreme:,.6g} in a visited state, but with the "
                f"observed rewards and gamma={method.gamma:g} no value exceeds {bound:,.6g} in magnitude. "
                "The step size is likely too large: lower optimizer.lr, or use layer_norm or rl.optim.ObGD."
            )

    def _compute_estimates(self) -> FloatArray:
        """In visited states. A table gives all its entries, since an unvisited one has its initial value."""
        head: Any = self.method.head
        if has_binary_features(head) and type(head.features) is OneHot:
            return np.array([bound.item() for bound in head.weight.detach().aminmax()])
        rows = np.stack([*self.observations, self.method.current_transition.obs])
        return diagnostics.compute_outputs(self.method, rows)

    def _compute_value_bound(self) -> float | None:
        """The largest magnitude of a true value, or None where the rewards do not bound what is learned."""
        method, result = self.method, self.result
        detector = method.main_estimator.divergence_detector
        has_other_target = hasattr(method, "average_reward") or any(map(method.overrides, TARGET_HOOKS))
        if has_other_target or not (detector.has_learned and detector.largest_reward):
            return None
        is_off_policy = self.interaction.target_policy is not None or method.bootstrap == "max"
        if method.gamma < 1:
            horizon = 1 / (1 - method.gamma)
        elif result.truncated.any() or is_off_policy:
            horizon = max(result.steps, detector.longest_episode)  # the evaluated episodes are not observed
        else:
            horizon = detector.longest_episode
        return max(detector.return_bound, detector.largest_reward * horizon)


def _get_single_env(env: Any) -> Any:
    """The first environment of a vector environment, where it is accessible."""
    return getattr(env.unwrapped, "envs", [env])[0] if isinstance(env, gym.vector.VectorEnv) else env


def has_time_limit(env: Any) -> bool:
    env = _get_single_env(env)
    if isinstance(env, gym.Env):
        return bool(get_time_limits(env))
    return bool(getattr(env.unwrapped, "max_episode_steps", 0) or (env.spec and env.spec.max_episode_steps))


def _has_terminal_states(env: Any) -> bool:
    with contextlib.suppress(ValueError):
        return bool(TransitionTable.of(_get_single_env(env).unwrapped).terminated.any())
    return False


def _describe_task(env: Any) -> dict[str, Any]:
    """What distinguishes this environment from others with the same id, for runs that have no config."""
    env = _get_single_env(env)
    *wrapper_types, _ = map(type, get_layers(env))
    spec = env.unwrapped.spec
    kwargs = {key: value for key, value in (spec.kwargs if spec else {}).items() if key != "render_mode"}
    if isinstance(env.unwrapped, TabularEnv) and not spec:
        kwargs["table"] = env.unwrapped.table
    return {
        "class": type(env.unwrapped).__qualname__,
        "kwargs": {key: _summarize_argument(value) for key, value in kwargs.items()},
        "max_episode_steps": min(map(get_max_episode_steps, get_time_limits(env)), default=None),
        "wrappers": [cls.__name__ for cls in wrapper_types if cls not in TRANSPARENT_WRAPPERS],
    }


def _summarize_argument(value: Any) -> Any:
    """`value` if it is a short JSON scalar, and otherwise a text that is equal for equal data."""
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    text = value if type(value) is str else json.dumps(value, default=_convert_to_json, skipkeys=True)
    return text if len(text) <= MAX_ARGUMENT_LENGTH else compute_digest(text)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        is_short = value.size <= MAX_ARGUMENT_LENGTH
        return value.tolist() if is_short else compute_digest(value.tobytes(), length=64)
    if isinstance(value, TransitionTable):
        return value.compute_digest()
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))
