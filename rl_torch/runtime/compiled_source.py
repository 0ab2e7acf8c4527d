"""Resets or steps the active environments in compiled code, and fills in their transitions."""

from typing import Any

import gymnasium as gym

from rl_torch.core.compat import gymnasium as compat
from rl_torch.core.structs import StaticFlag, Struct, StructList
from rl_torch.core.vectors import copy
from rl_torch.envs.compiled.base import CompiledEnv
from rl_torch.envs.compiled.selection import get_compiled_env_class, get_time_limits
from rl_torch.runtime.progress import EnvState


def list_members(env: Any) -> list[Any]:
    """The single environments that compiled ones could replace."""
    if isinstance(env, gym.Env):
        return [env]
    is_plain = type(env) is gym.vector.SyncVectorEnv and not {"step", "reset"} & vars(env).keys()
    members = list(env.envs) if is_plain else []
    return members if len({id(member.unwrapped) for member in members}) == len(members) else []


def find_compiled_class(env: Any) -> type[CompiledEnv] | None:
    classes = set(map(get_compiled_env_class, list_members(env)))
    return classes.pop() if len(classes) == 1 else None


class CompiledSource(Struct):
    is_vector = StaticFlag()

    def __init__(self, env: Any, compiled_class: type[CompiledEnv], states: StructList[EnvState]) -> None:
        members = list_members(env)
        self.is_vector = len(members) > 1
        self._env, self._time_limits = env, list(map(get_time_limits, members))
        self.envs, self.states = StructList(compiled_class(member.unwrapped) for member in members), states

    def read_envs(self) -> None:
        for env, wrappers in zip(self.envs, self._time_limits, strict=True):
            env.read_env()
            env.elapsed_steps = compat.get_elapsed_steps(wrappers[0]) if wrappers else 0
            env.max_episode_steps = compat.get_max_episode_steps(wrappers[0]) if wrappers else 2**63 - 1

    def write_envs(self) -> None:
        for env, wrappers in zip(self.envs, self._time_limits, strict=True):
            env.write_env()
            for wrapper in wrappers:
                compat.set_elapsed_steps(wrapper, env.elapsed_steps)
        if isinstance(self._env, gym.vector.SyncVectorEnv):
            compat.get_autoreset_mask(self._env)[:] = [not state.in_episode for state in self.states]

    def copy_observation(self, env: CompiledEnv, state: EnvState) -> None:
        copy(state.transition.next_obs, env.obs)
        copy(state.mask, env.mask)

    def reset(self) -> None:
        for index in range(len(self.envs) if self.is_vector else 1):
            env, state = self.envs[index], self.states[index]
            if not self.is_vector or state.transition.is_active:
                env.reset()
                env.elapsed_steps = 0
                self.copy_observation(env, state)

    def step(self) -> None:
        for index in range(len(self.envs) if self.is_vector else 1):
            env, state = self.envs[index], self.states[index]
            t = state.transition
            if t.is_active:
                env.step(state.action_index)
                env.elapsed_steps += 1
                t.reward, t.terminated = env.reward, env.terminated
                t.truncated = env.elapsed_steps >= env.max_episode_steps
                if not env.terminated:
                    self.copy_observation(env, state)
