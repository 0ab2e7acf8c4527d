"""CartPole."""

import math
from typing import Any

from rl_torch.core.structs import Flag, Real
from rl_torch.envs.compiled.base import CompiledEnv


class CartPole(CompiledEnv):
    gravity, masspole, total_mass, length, polemass_length = Real(), Real(), Real(), Real(), Real()
    force_mag, tau = Real(), Real()
    x_threshold, theta_threshold_radians = Real(), Real()
    _sutton_barto_reward = Flag()

    @staticmethod
    def supports_env(env: Any) -> bool:
        return bool(env.kinematics_integrator == "euler")

    def precompute_angles(self) -> None:
        self.cos, self.sin = math.cos(self.state[2]), math.sin(self.state[2])

    def reset(self) -> None:
        for i in range(4):
            self.state[i] = self.random_generator.uniform(-0.05, 0.05)
        self.terminated = False
        self.observe_state()

    def step(self, action: int) -> None:
        state = self.state
        speed, spin, cos, sin = state[1], state[3], self.cos, self.sin
        force = self.force_mag if action == 1 else -self.force_mag
        push = (force + self.polemass_length * (spin * spin) * sin) / self.total_mass
        inertia = self.length * (4 / 3 - self.masspole * (cos * cos) / self.total_mass)
        spin_rate = (self.gravity * sin - cos * push) / inertia
        state[0] += self.tau * speed
        state[1] += self.tau * (push - self.polemass_length * spin_rate * cos / self.total_mass)
        state[2] += self.tau * spin
        state[3] += self.tau * spin_rate
        has_fallen = abs(state[2]) > self.theta_threshold_radians
        self.terminated = bool(abs(state[0]) > self.x_threshold or has_fallen)
        self.reward = (-1.0 if self.terminated else 0.0) if self._sutton_barto_reward else 1.0
        self.observe_state()

    def read_env(self) -> None:
        super().read_env()
        self.terminated = self._env.steps_beyond_terminated is not None

    def write_env(self) -> None:
        super().write_env()
        self._env.steps_beyond_terminated = 0 if self.terminated else None
