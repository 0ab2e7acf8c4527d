"""The nonstationary bandit of Sutton and Barto, exercise 2.5."""

from typing import Any

import gymnasium as gym
import numpy as np

from rl_torch.core.validation import check_counts, check_number


class DriftingBandit(gym.Env[int, int]):
    """`arms` arms, whose means start at 0 and take independent random walks. One state; continuing.

    A pull pays the arm's mean plus N(0, `noise`²), and then every mean moves by N(0, `drift`²).
    `info["best_arm"]` says whether the pulled arm had the highest mean, ties included. `pulls` and
    `best_pulls` count since the last reset.
    """

    def __init__(self, arms: int = 10, drift: float = 0.01, noise: float = 1.0) -> None:
        check_counts(arms=arms)
        self.drift, self.noise = check_number("drift", drift, 0), check_number("noise", noise, 0)
        self.observation_space: gym.Space[Any] = gym.spaces.Discrete(1)
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(arms)
        self.arms, self.means = int(arms), np.zeros(arms)
        self.pulls = self.best_pulls = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.means = np.zeros(self.arms)
        self.pulls = self.best_pulls = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.arms or action != int(action):
            raise ValueError(f"The action must be an integer in 0..{self.arms - 1}, got {action!r}.")
        means, generator = self.means, self.np_random
        mean = means.item(int(action))
        is_best = mean == means.item(means.argmax())  # several times faster than means.max()
        self.pulls += 1
        self.best_pulls += is_best
        reward = mean + self.noise * generator.standard_normal()
        means += generator.normal(0.0, self.drift, self.arms)
        return 0, reward, False, False, {"best_arm": is_best}

    def state_dict(self) -> dict[str, Any]:
        """Everything that changes, apart from `np_random`, as plain lists and numbers."""
        return {"means": self.means.tolist(), "pulls": self.pulls, "best_pulls": self.best_pulls}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        means = np.array(state["means"], dtype=np.float64)
        if means.shape != (self.arms,):
            raise ValueError(f"This bandit has {self.arms} arms, but the saved one has {means.size}.")
        self.means, self.pulls, self.best_pulls = means, int(state["pulls"]), int(state["best_pulls"])
