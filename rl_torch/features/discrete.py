"""Features of discrete states."""

import math
from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np

from rl_torch.core import spaces
from rl_torch.core.validation import MAX_WEIGHTS, check_integer, check_size_limit
from rl_torch.features.grid import GridFeatures, Grids


def _get_discrete_bounds(name: str, space: gym.Space[Any]) -> spaces.Bounds:
    bounds = spaces.get_bounds(space)
    if not bounds.is_discrete.all():
        raise ValueError(f"{name} needs discrete observations, got {space}. Try tiles or an MLP.")
    return bounds


def _create_grid(counts: list[int], start: Any, scale: float = 1, offset: float = 0) -> Grids:
    starts = [check_integer("start", value, -(2**53)) for value in np.broadcast_to(start, len(counts))]
    zeros = np.zeros(1, np.int64)
    return Grids(
        n_inputs=len(counts),
        inputs=np.arange(len(counts)),
        low=np.array(starts, np.float64),
        scale=np.full(len(counts), float(scale)),
        top=np.array(counts, np.float64),
        states=np.array(counts, np.int64),
        offsets=np.full((len(counts), 1), float(offset)),
        strides=np.array([[math.prod(counts[i + 1 :])] for i in range(len(counts))], np.int64),
        origin=zeros,
        modulus=zeros,
        first=zeros,
    )


class OneHot(GridFeatures):
    """One feature per state, which makes a linear head a table.

    `n` is the number of states, or the number of values of each input: `(32, 11, 2)` gives 704 joint states.
    `start` is the lowest state, or the lowest value of each input.
    """

    def __init__(self, n: int | Sequence[int], start: int | Sequence[int] = 0) -> None:
        super().__init__()
        counts = [check_integer("n", count) for count in np.ravel(np.array(n, object))]
        remedy = "Use tiles or an MLP instead of a table."
        self.n_features = check_size_limit("states", math.prod(counts), MAX_WEIGHTS, remedy)
        self.grids = _create_grid(counts, start)

    @classmethod
    def for_space(cls, space: gym.Space[Any]) -> Self:
        bounds = _get_discrete_bounds(cls.__name__, space)
        return cls(bounds.counts, bounds.low.astype(int).tolist())


class StateAggregation(GridFeatures):
    """One feature for each of `n_groups` groups of consecutive states. Sutton and Barto, example 9.1.

    There are `n_states` states, and the lowest is `start`.
    """

    def __init__(self, n_states: int, n_groups: int, start: int = 0) -> None:
        super().__init__()
        n_states = check_integer("n_states", n_states, high=MAX_WEIGHTS)
        self.n_features = check_integer("n_groups", n_groups, high=n_states)
        # Half a step of offset keeps rounding from moving a state across a boundary.
        self.grids = _create_grid([n_states], start, self.n_features / n_states, 0.5 / n_states)

    @classmethod
    def for_space(cls, space: gym.Space[Any], n_groups: int = 10) -> Self:
        bounds = _get_discrete_bounds(cls.__name__, space)
        if len(bounds.counts) != 1:
            raise ValueError(f"{cls.__name__} needs a single Discrete observation, got {space}.")
        return cls(bounds.counts[0], n_groups, int(bounds.low[0]))
