"""MountainCar."""

import math

from rl_torch.core.structs import Real
from rl_torch.envs.compiled.base import CompiledEnv


class MountainCar(CompiledEnv):
    STATE_SIZE = 2
    min_position, max_position, max_speed = Real(), Real(), Real()
    goal_position, goal_velocity = Real(), Real()
    force, gravity = Real(), Real()

    def precompute_angles(self) -> None:
        self.cos = math.cos(3 * self.state[0])

    def reset(self) -> None:
        self.state[0], self.state[1] = self.random_generator.uniform(-0.6, -0.4), 0.0
        self.observe_state()

    def step(self, action: int) -> None:
        position, velocity = self.state[0], self.state[1]
        velocity += (action - 1) * self.force + self.cos * -self.gravity
        velocity = min(max(velocity, -self.max_speed), self.max_speed)
        position = min(max(position + velocity, self.min_position), self.max_position)
        if position == self.min_position and velocity < 0:
            velocity = 0.0
        self.state[0], self.state[1] = position, velocity
        self.reward = -1.0
        self.terminated = bool(position >= self.goal_position and velocity >= self.goal_velocity)
        self.observe_state()
