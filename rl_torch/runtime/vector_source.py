"""Resets or steps a vector environment, and splits its results by environment index."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rl_torch.core.arguments import convert_to_numpy, read_autoreset_mode, select_env
from rl_torch.core.compat.gymnasium import copy_final_observations
from rl_torch.core.errors import EnvError
from rl_torch.core.spaces import Layout
from rl_torch.runtime.gym_source import GymSource, check_result, check_unpacking_error
from rl_torch.runtime.progress import EnvState

type VectorEnv = gym.vector.VectorEnv[Any, Any, Any]

MAX_SEED = 2**31 - 1  # ALE's seeds are int32
RESTART_STREAM = 3


def derive_env_seed(seed: int, num_envs: int, steps: int = 0) -> int:
    """The seed for a vector environment's `reset`, after `steps` steps of the run with `seed`.

    An int is the only seed that every vector environment accepts, and most expand it to `num_envs`
    consecutive seeds. Each run seed therefore gets its own block of that size.
    """
    block_count = MAX_SEED // num_envs
    if steps:  # the environment could not be restored, and must not repeat any run's first episodes
        return int(np.random.default_rng([seed, RESTART_STREAM, steps]).integers(block_count)) * num_envs
    return seed if num_envs == 1 else seed % block_count * num_envs


def get_autoreset_mode(env: VectorEnv) -> str:
    mode = env.metadata.get("autoreset_mode", "next_step")
    if env.metadata is env.unwrapped.metadata:
        # All of ALE's instances share one metadata dict, which holds the mode of the newest.
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    return read_autoreset_mode(gym.vector.AutoresetMode(mode) if mode in gym.vector.AutoresetMode else mode)


class VectorSource:
    """`stepped_env` is `env`, or a recorder around it. Each environment's part goes through a `GymSource`."""

    def __init__(self, env: VectorEnv, stepped_env: Any, states: list[EnvState], layout: Layout) -> None:
        if (batch_size := getattr(env.unwrapped, "batch_size", env.num_envs)) in range(1, env.num_envs):
            raise ValueError(
                f"The vector environment steps only batch_size={batch_size} of its num_envs={env.num_envs} "
                "environments at a time. Create it with batch_size equal to num_envs."
            )
        self.env, self.stepped_env, self.states, self.mode = env, stepped_env, states, get_autoreset_mode(env)
        self.readers = [GymSource(None, state, layout, env.single_action_space) for state in states]
        self.seed: int | None = None  # for the next reset, which is then of all environments
        self.is_inside = False  # true while an exception would be the environment's
        self.reset_result: Any = None  # of the environments that reset in the latest step

    def set_seed(self, seed: int, step_count: int) -> None:
        self.seed = derive_env_seed(seed, self.env.num_envs, step_count)

    def _call_env(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        self.is_inside = True
        try:
            result = getattr(self.stepped_env, method_name)(*args, **kwargs)
        except (ValueError, TypeError) as error:
            check_unpacking_error(error)
            raise
        self.is_inside = False
        return check_result(method_name, result, list)

    def _batch_actions(self) -> Any:
        space = self.env.single_action_space
        if isinstance(space, gym.spaces.Discrete):
            return np.array([state.action_index + int(space.start) for state in self.states], space.dtype)
        empty: Any = gym.vector.utils.create_empty_array(space, len(self.states))
        return gym.vector.utils.concatenate(space, [state.host.action for state in self.states], empty)

    def reset(self) -> None:
        reset_mask = np.array([state.transition.is_active for state in self.states])
        if self.seed is not None:
            self.reset_result, self.seed = self._call_env("reset", seed=self.seed), None
        elif self.mode == "disabled":
            self.reset_result = self._call_env("reset", options={"reset_mask": reset_mask.copy()})
        obs, info = self.reset_result
        for index in np.flatnonzero(reset_mask).tolist():
            mask = _get_info_entry(info, index, "action_mask")
            self.readers[index].read_observation(select_env(obs, index), _create_info(mask))

    def step(self) -> None:
        inner = self.env.unwrapped
        may_overwrite = self.mode == "same_step" and isinstance(inner, gym.vector.SyncVectorEnv)
        with copy_final_observations(inner) if may_overwrite else contextlib.nullcontext():  # type: ignore[arg-type]
            obs, *columns, info = self._call_env("step", self._batch_actions())
        self.reset_result = obs, info
        batches = map(self._split_batch, ("reward", "terminated", "truncated"), columns, strict=True)
        for index, (reward, terminated, truncated) in enumerate(zip(*batches, strict=True)):
            if not self.states[index].transition.is_active:  # it spent this step on its reset
                if terminated or truncated:
                    raise self._create_mode_error(index, "ended an episode in the step after its last one")
                continue
            next_obs, mask = select_env(obs, index), _get_info_entry(info, index, "action_mask")
            if terminated or truncated:
                final_obs = _get_info_entry(info, index, "final_obs")
                if final_obs is None:  # its name before Gymnasium 1.0
                    final_obs = _get_info_entry(info, index, "final_observation")
                if self.mode == "same_step":
                    next_obs, mask = final_obs, _get_info_entry(info, index, "final_info", "action_mask")
                    if final_obs is None and not terminated:
                        raise EnvError(
                            f"Environment {index} was truncated and reset in one step with no "
                            'info["final_obs"] to bootstrap from. Provide it, or use AutoresetMode.NEXT_STEP.'
                        )
                elif final_obs is not None and not _is_same_observation(final_obs, next_obs):
                    raise self._create_mode_error(index, "was reset in the last step of its episode")
            self.readers[index].read_step((next_obs, reward, terminated, truncated, _create_info(mask)))

    def _split_batch(self, name: str, batch: Any) -> list[Any]:
        array, num_envs = np.asarray(convert_to_numpy(batch)), self.env.num_envs
        if array.shape not in ((num_envs,), (num_envs, 1)):
            raise EnvError(
                f"The vector environment's {name} must have shape ({num_envs},), with one value for each "
                f"environment, got shape {array.shape}."
            )
        return array.ravel().tolist()

    def _create_mode_error(self, env_index: int, symptom: str) -> EnvError:
        return EnvError(
            f"Environment {env_index} {symptom}, which contradicts the autoreset mode {self.mode!r}. "
            'Set env.metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it implements.'
        )


def _create_info(mask: Any) -> dict[str, Any]:
    return {} if mask is None else {"action_mask": mask}


def _is_same_observation(first: Any, second: Any) -> bool:
    try:
        return np.allclose(Layout(first).flat, Layout(second).flat, equal_nan=True)
    except ValueError:
        return False


def _get_info_entry(info: Any, env_index: int, key: str, *subkeys: str) -> Any:
    """One environment's `info[key][subkey]...`, or None. `info` is a dict of batches or a list of dicts."""
    if info is None:
        return None
    if not isinstance(info, Mapping):
        entry = info[env_index]
        for name in (key, *subkeys):
            entry = None if entry is None else entry.get(name)
        return entry
    if info.get(key) is None or (f"_{key}" in info and not info[f"_{key}"][env_index]):
        return None
    return _get_info_entry(info[key], env_index, *subkeys) if subkeys else select_env(info[key], env_index)
