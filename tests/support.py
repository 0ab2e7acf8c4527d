"""Heads and experience that several test files share. Few kinds, since each costs a compile."""

from typing import NamedTuple

import numpy as np
import torch

import rl_torch as rl


def create_sgd(head, lr=0.1):
    return torch.optim.SGD(head.parameters(), lr=lr)


def create_table_head(n, n_actions=None, fill=0.0):
    return rl.LinearValue(rl.OneHot(n), n_actions, initial_weight=fill).double()


def create_tile_head(n_actions=None, **options):
    return rl.LinearValue(rl.TileCoding([0, 0], [1, 1], tilings=4, tiles=3, **options), n_actions).double()


def create_fourier_head(n_actions=None):
    return rl.LinearValue(rl.Fourier([0, 0], [1, 1], 3), n_actions).double()


def create_mlp_head(n_actions=None, **options):
    torch.manual_seed(0)
    return rl.MLPValue(2, (17, 16), n_actions, layer_norm=True, **options).double()


def get_weights(head):
    return torch.cat([parameter.detach().reshape(-1) for parameter in head.parameters()]).numpy().copy()


class Step(NamedTuple):
    obs: np.ndarray
    action: int
    reward: float
    next_obs: np.ndarray
    next_action: int
    terminated: bool
    truncated: bool
    next_probs: np.ndarray
    ratio: float
    next_ratio: float


def create_episodes(lengths=(7, 1, 12, 5), n_actions=3, seed=0, off_policy=False, terminating=True):
    """Random experience in the unit square. Episodes end by termination and by truncation in turn."""
    rng, result = np.random.default_rng(seed), []
    for number, length in enumerate(lengths):
        obs, actions = rng.random((length + 1, 2)), rng.integers(n_actions, size=length + 1).tolist()
        ratios = rng.uniform(0.3, 1.6, length + 1).tolist() if off_policy else [1.0] * (length + 1)
        terminal = terminating and number % 2 == 0
        result.append(
            [
                Step(
                    *(obs[t], actions[t], rng.normal(), obs[t + 1], actions[t + 1]),
                    *(t == length - 1 and terminal, t == length - 1 and not terminal),
                    *(rng.dirichlet(np.ones(n_actions)), ratios[t], ratios[t + 1]),
                )
                for t in range(length)
            ]
        )
    return result


def step_through(method, experience, control=False):
    """Steps through episodes, or through a plain list of steps. Returns the errors."""
    errors = []
    for s in experience if isinstance(experience[0], Step) else [s for e in experience for s in e]:
        options = (
            {"action": s.action, "next_action": s.next_action, "next_probs": s.next_probs} if control else {}
        )
        options |= {"ratio": s.ratio, "next_ratio": s.next_ratio}
        errors.append(method.step(s.obs, s.reward, s.next_obs, s.terminated, s.truncated, **options))
    return errors
