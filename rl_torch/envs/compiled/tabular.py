"""Any environment that is a table of transitions."""

from typing import Any

import numpy as np

from rl_torch.core.vectors import copy
from rl_torch.envs.compiled.base import CompiledEnv
from rl_torch.envs.table import TabularEnv, TransitionTable


def _search_cumulative(cumulative: Any, first: int, end: int, uniform_sample: float) -> int:
    """The first entry from `first` that is above `uniform_sample`, or `first` if none is."""
    low, high = first, end
    while low < high:
        middle = (low + high) // 2
        if cumulative[middle] > uniform_sample:
            high = middle
        else:
            low = middle + 1
    return low if low < end else first


class Tabular(CompiledEnv):
    STATE_SIZE = 2  # the state, and the last action or -1

    @staticmethod
    def supports_env(env: Any) -> bool:
        return not getattr(env, "fickle_passenger", False)

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._source = self._read_source(is_copy=True)
        table = TransitionTable.of(env)
        self.first, self.cumulative, self.next_state = table.first, table.cumulative, table.next_state
        self.rewards, self.ends, self.masks = table.reward, table.terminated, table.mask
        self.start = np.cumsum(table.start)

    def _read_source(self, is_copy: bool = False) -> Any:
        env = self._env
        if isinstance(env, TabularEnv):
            return id(env.table)
        transitions = env.P
        if is_copy:
            transitions = {s: {a: list(outcomes) for a, outcomes in row.items()} for s, row in env.P.items()}
        return transitions, np.asarray(env.initial_state_distrib).tobytes()

    def is_current(self) -> bool:
        return bool(self._read_source() == self._source)

    def enter_state(self, state: int) -> None:
        self.state[0] = self.obs[0] = state
        copy(self.mask, self.masks[state])

    def reset(self) -> None:
        self.state[1] = -1
        self.enter_state(_search_cumulative(self.start, 0, len(self.start), self.random_generator.random()))

    def step(self, action: int) -> None:
        pair = int(self.state[0]) * len(self.mask) + action
        first, end = self.first[pair], self.first[pair + 1]
        outcome = _search_cumulative(self.cumulative, first, end, self.random_generator.random())
        self.reward = float(self.rewards[outcome])
        self.terminated = bool(self.ends[outcome])
        self.state[1] = action
        self.enter_state(self.next_state[outcome])

    def read_env(self) -> None:
        env = self._env
        self.random_generator.set_generator(env.np_random)
        if not 0 <= env.s < len(self.start):
            raise ValueError(f"The environment's state {env.s} is outside its table.")
        self.state[:] = env.s, -1 if getattr(env, "lastaction", None) is None else env.lastaction

    def write_env(self) -> None:
        self._env.s = int(self.state[0])
        if hasattr(self._env, "lastaction"):
            self._env.lastaction = None if self.state[1] < 0 else int(self.state[1])
