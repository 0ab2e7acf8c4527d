"""The base class of compiled environments: Gymnasium's dynamics, in code that the compiled engine can run.

One reads its constants and state from the instance, draws from the instance's generator in the same order,
and writes back the state that it reached. The order of arithmetic follows Gymnasium's, to the last bit.
"""

import math
from typing import Any

import numpy as np

from rl_torch.core.random_generator import RandomGenerator
from rl_torch.core.structs import Flag, Integer, Real, Struct


class CompiledEnv(Struct):
    STATE_SIZE = 4
    resets_in_python = False
    elapsed_steps, max_episode_steps = Integer(), Integer()
    reward = Real()
    terminated = Flag()
    cos, sin = Real(), Real()  # from `precompute_angles`

    def __init__(self, env: Any) -> None:
        self._env, self.random_generator = env, RandomGenerator(env.np_random)
        self.obs, self.mask = np.zeros(math.prod(env.observation_space.shape)), np.ones(env.action_space.n)
        self.state = np.zeros(self.STATE_SIZE)
        self._constant_fields = list(self.declared_fields.items())[len(CompiledEnv.declared_fields) :]

    @staticmethod
    def supports_env(env: Any) -> bool:
        """Whether this instance's options leave it with the compiled environment's dynamics."""
        return True

    def reset(self) -> None:
        raise NotImplementedError

    def step(self, action: int) -> None:
        raise NotImplementedError

    def is_current(self) -> bool:
        """Whether the instance still has the dynamics that this was created from."""
        return True

    def read_env(self) -> None:
        """Reads the instance. A subclass's own fields are the instance's constants of the same names."""
        self.random_generator.set_generator(self._env.np_random)
        for name, field in self._constant_fields:
            field.__set__(self, getattr(self._env, name))
        self.state[:] = self._env.state
        self.precompute_angles()

    def precompute_angles(self) -> None:
        """Starts on what the next step needs whatever its action, so that the processor does it meanwhile."""

    def write_env(self) -> None:
        self._env.state = self.state.copy()

    def observe_state(self) -> None:
        for i in range(len(self.obs)):
            self.obs[i] = np.float32(self.state[i])
        self.precompute_angles()
