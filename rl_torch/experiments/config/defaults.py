"""Defaults that depend on the environment's spaces. docs/comparison.md has the measurements behind them."""

import math
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from rl_torch.core import spaces
from rl_torch.features import OneHot, is_binary
from rl_torch.heads.linear import is_linear


class FamilyDefaults(NamedTuple):
    """The defaults for a family of heads. `bootstrap` applies only if the config has no method.kind."""

    steps: int
    bootstrap: str
    lam: float
    epsilon: dict[str, float]


# 400,000 steps take under a minute even where the environment steps in Python.
TABULAR = FamilyDefaults(400_000, "max", 0.5, {"start": 1.0, "end": 0.01, "fraction": 0.5})
# λ = 0.9 does as well on most seeds, and far worse on a few.
LINEAR = FamilyDefaults(500_000, "sarsa", 0.8, {"start": 0.1, "end": 0.0, "fraction": 0.5})
NETWORK = FamilyDefaults(500_000, "max", 0.8, {"start": 1.0, "end": 0.01, "fraction": 0.1})
NETWORK_OPTIONS = {"layer_norm": True, "sparsity": 0.9, "normalize": True, "scale_rewards": True}
MAX_TABLE_SIZE, MAX_TILED_INPUTS = 100_000, 3
GAMMA, N_STEPS, POLYNOMIAL_DEGREE = 0.99, 4, 2
DENSE_OPTIMIZER = "intentional"  # for networks, and for linear heads whose features are not binary
LINEAR_STEP = 0.1  # the fraction of the error that one update removes
MONTE_CARLO_TABLE_LR = 0.01  # a full return is far noisier than a bootstrapped one
MIN_TIME_LIMIT, MAX_TIME_LIMIT, TIME_LIMIT_PER_STATE = 1000, 10_000, 20
NETWORK_LR = 3e-4


def get_family_defaults(head: torch.nn.Module) -> FamilyDefaults:
    if not is_linear(head):
        return NETWORK
    return TABULAR if isinstance(head.features, OneHot) else LINEAR


def choose_features_kind(space: gym.Space[Any]) -> str | None:
    """The features that suit a linear head on `space`, or None if it needs a network."""
    bounds = spaces.get_bounds(space)
    is_categorical = isinstance(space, gym.spaces.Discrete)  # adjacent values are unrelated, so no tiles
    with np.errstate(over="ignore", invalid="ignore"):
        state_count = np.prod(bounds.high - bounds.low + 1)
    if is_categorical or (bounds.is_discrete.all() and state_count <= MAX_TABLE_SIZE):
        return "one_hot"
    # An integer Box stores an infinite bound as the limit of its dtype.
    is_saturated = bounds.is_discrete & (np.maximum(-bounds.low, bounds.high) >= np.iinfo(np.int32).max)
    is_bounded = not bounds.unbounded and not is_saturated.any() and (bounds.low < bounds.high).all()
    return "tiles" if len(bounds.low) <= MAX_TILED_INPUTS and is_bounded else None


def choose_time_limit(space: gym.Space[Any]) -> int:
    """Long enough to visit every state of a small table many times."""
    if choose_features_kind(space) != "one_hot":
        return MAX_TIME_LIMIT
    state_count = math.prod(map(int, spaces.get_bounds(space).counts))
    return min(max(MIN_TIME_LIMIT, TIME_LIMIT_PER_STATE * state_count), MAX_TIME_LIMIT)


def is_channels_first(shape: tuple[int, ...] | None) -> bool:
    """Two equal adjacent axes are an image's height and width. Otherwise the shortest is its channels."""
    if shape is None or len(shape) != 3 or shape[0] == shape[1]:
        return False
    return shape[1] == shape[2] or shape[0] < min(shape[1:])


def is_small_image(space: gym.Space[Any]) -> bool:
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 3:
        return False
    image_size = space.shape[1:] if is_channels_first(space.shape) else space.shape[:2]
    return min(image_size) >= 3 and math.prod(image_size) <= 1024


def has_categories(space: gym.Space[Any]) -> bool:
    """Whether some inputs are categorical, and so need one-hot encoding for a network."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(has_categories, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)


@torch.no_grad()
def choose_linear_lr(head: Any, space: gym.Space[Any]) -> float:
    """LINEAR_STEP / E[x·x], Sutton and Barto's equation 9.19, over uniform samples of `space`."""
    bounds = spaces.get_bounds(space)
    low, high = bounds.low.copy(), bounds.high.copy()
    low[bounds.unbounded], high[bounds.unbounded] = -2, 2
    if head.observation_moments is not None:
        low[:], high[:] = -2, 2
    samples = np.random.default_rng(0).uniform(low, high, (64, len(low)))
    inputs = torch.from_numpy(np.where(bounds.is_discrete, samples.round(), samples)).to(head.weight)
    inputs = inputs[:, 0].long() if isinstance(space, gym.spaces.Discrete) else inputs
    if is_binary(head.features):
        squared_norm = head.features.active(inputs).shape[-1]
    else:
        squared_norm = head.features(inputs).square().sum(-1).mean()
    return float(f"{LINEAR_STEP / max(float(squared_norm), 1.0):.3g}")
