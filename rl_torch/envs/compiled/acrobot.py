"""Acrobot."""

import math
from typing import Any

import numpy as np

from rl_torch.core.structs import Real
from rl_torch.envs.compiled.base import CompiledEnv

State = tuple[float, float, float, float]


def _advance_state(state: State, time: float, rate: State) -> State:
    angle1, angle2, spin1, spin2 = state
    return angle1 + time * rate[0], angle2 + time * rate[1], spin1 + time * rate[2], spin2 + time * rate[3]


def _wrap_angle(angle: float) -> float:
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


class Acrobot(CompiledEnv):
    resets_in_python = True  # the first state is float32, and NumPy's float32 cosine is its own
    dt, torque_noise_max = Real(), Real()
    LINK_LENGTH_1, LINK_MASS_1, LINK_MASS_2, LINK_MOI = Real(), Real(), Real(), Real()
    LINK_COM_POS_1, LINK_COM_POS_2 = Real(), Real()
    MAX_VEL_1, MAX_VEL_2 = Real(), Real()

    @staticmethod
    def supports_env(env: Any) -> bool:
        return bool(env.book_or_nips == "book" and list(env.AVAIL_TORQUE) == [-1, 0, 1])

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.two = np.array([2.0])  # a constant would turn pow into x·x, which can round the other way

    def reset(self) -> None:
        for i in range(4):
            self.state[i] = np.float32(self.random_generator.uniform(-0.1, 0.1))
        start = self.state.astype(np.float32)
        self.obs[0:4:2], self.obs[1:4:2], self.obs[4:] = np.cos(start[:2]), np.sin(start[:2]), start[2:]

    def compute_derivative(self, state: State, torque: float) -> State:
        """The equations of motion of Sutton and Barto, first edition, figure 11.5."""
        m1, m2, l1, moment, g = self.LINK_MASS_1, self.LINK_MASS_2, self.LINK_LENGTH_1, self.LINK_MOI, 9.8
        c1, c2, two = self.LINK_COM_POS_1, self.LINK_COM_POS_2, self.two[0]
        angle1, angle2, spin1, spin2 = state
        cos2, sin2 = math.cos(angle2), math.sin(angle2)
        d1 = m1 * c1**2 + m2 * (l1**2 + c2**2 + 2 * l1 * c2 * cos2) + moment + moment
        d2 = m2 * (c2**2 + l1 * c2 * cos2) + moment
        phi2 = m2 * c2 * g * math.cos(angle1 + angle2 - math.pi / 2)
        swing = -m2 * l1 * c2 * math.pow(spin2, two) * sin2 - 2 * m2 * l1 * c2 * spin2 * spin1 * sin2
        phi1 = swing + (m1 * c1 + m2 * l1) * g * math.cos(angle1 - math.pi / 2) + phi2
        net_torque = torque + d2 / d1 * phi1 - m2 * l1 * c2 * math.pow(spin1, two) * sin2 - phi2
        rate2 = net_torque / (m2 * c2**2 + moment - math.pow(d2, two) / d1)
        return spin1, spin2, -(d2 * rate2 + phi1) / d1, rate2

    def step(self, action: int) -> None:
        s, dt, torque = self.state, self.dt, action - 1.0
        if self.torque_noise_max > 0:
            torque += self.random_generator.uniform(-self.torque_noise_max, self.torque_noise_max)
        start = (s[0], s[1], s[2], s[3])
        k1 = self.compute_derivative(start, torque)
        k2 = self.compute_derivative(_advance_state(start, dt / 2, k1), torque)
        k3 = self.compute_derivative(_advance_state(start, dt / 2, k2), torque)
        k4 = self.compute_derivative(_advance_state(start, dt, k3), torque)
        rate_sum = _advance_state(_advance_state(_advance_state(k1, 2.0, k2), 2.0, k3), 1.0, k4)
        end = _advance_state(start, dt / 6, rate_sum)
        s[0], s[1] = _wrap_angle(end[0]), _wrap_angle(end[1])
        s[2] = min(max(end[2], -self.MAX_VEL_1), self.MAX_VEL_1)
        s[3] = min(max(end[3], -self.MAX_VEL_2), self.MAX_VEL_2)
        self.terminated = -math.cos(s[0]) - math.cos(s[1] + s[0]) > 1
        self.reward = 0.0 if self.terminated else -1.0
        for link in range(2):
            self.obs[2 * link] = np.float32(math.cos(s[link]))
            self.obs[2 * link + 1] = np.float32(math.sin(s[link]))
            self.obs[4 + link] = np.float32(s[2 + link])
