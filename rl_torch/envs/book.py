"""The finite tasks of Sutton and Barto, 2nd edition. Each is only a table; `TabularEnv` does the stepping."""

from functools import lru_cache
from math import comb

import numpy as np
from numpy.typing import NDArray

from rl_torch.core.validation import check_counts, check_number
from rl_torch.envs.table import Outcome, TabularEnv, TransitionTable


class RandomWalk(TabularEnv):
    """A row of states with a terminal state at each end. Examples 6.2, 7.1 and 9.1.

    Observations are 0..n_states-1: the book's state k is observation k-1. Episodes start in the middle.
    An action moves left or right by 1 to `max_jump` states, uniformly, so the uniform policy is the book's
    walk. Termination pays `left_reward` or +1, and returns the outermost state on that side.
    """

    LEFT, RIGHT = 0, 1

    def __init__(self, n_states: int = 19, max_jump: int = 1, left_reward: float = -1.0) -> None:
        check_counts(n_states=n_states, max_jump=max_jump)
        super().__init__(_create_random_walk(n_states, max_jump, left_reward))


class AccessControl(TabularEnv):
    """Accept or reject the customer at the head of an infinite queue. Example 10.2; continuing.

    The observation is `free_servers * len(payments) + priority`, where `priority` indexes `payments`.
    Accepting earns the payment and occupies a server; with none free it is the same as rejecting. Then
    every busy server, the new one too, becomes free with `free_probability`. All `servers` start free.
    """

    REJECT, ACCEPT = 0, 1

    def __init__(
        self, servers: int = 10, free_probability: float = 0.06, payments: tuple[float, ...] = (1, 2, 4, 8)
    ) -> None:
        check_counts(servers=servers)
        check_number("free_probability", free_probability, 0, 1)
        if len(payments) == 0:
            raise ValueError("payments must hold one payment for each priority, got none.")
        super().__init__(_create_access_control(servers, free_probability, tuple(payments)))


class Baird(TabularEnv):
    """Baird's counterexample. Figure 11.1; continuing, and every reward is 0.

    Observations 0..5 are the upper states and 6 the lower one; the start is uniform. The dashed action
    leads to a random upper state and the solid action to the lower state.
    """

    DASHED, SOLID = 0, 1
    BEHAVIOUR_POLICY = (6 / 7, 1 / 7)
    TARGET_POLICY = (0.0, 1.0)

    def __init__(self) -> None:
        super().__init__(_create_baird())

    @staticmethod
    def features() -> NDArray[np.float64]:
        """The (7, 8) feature matrix: upper state i has the value 2wᵢ + w₈, and the lower w₇ + 2w₈."""
        own_weight = np.diag([2.0] * 6 + [1.0])
        shared_weight = [1.0] * 6 + [2.0]
        return np.column_stack([own_weight, shared_weight])


@lru_cache(maxsize=8)
def _create_random_walk(n_states: int, max_jump: int, left_reward: float) -> TransitionTable:
    jumps = np.arange(1, max_jump + 1)
    destinations = (np.arange(n_states)[:, None, None] + np.stack([-jumps, jumps])).ravel()
    exits_left, exits_right = destinations < 0, destinations >= n_states
    start = np.zeros(n_states)
    start[(n_states - 1) // 2] = 1
    first = np.arange(0, destinations.size + 1, max_jump)
    probability, next_state = np.full(destinations.size, 1 / max_jump), destinations.clip(0, n_states - 1)
    reward = np.select([exits_left, exits_right], [left_reward, 1.0])
    terminated, mask = exits_left | exits_right, np.ones((n_states, 2))
    return TransitionTable(n_states, 2, first, probability, next_state, reward, terminated, start, mask)


@lru_cache(maxsize=8)
def _create_access_control(servers: int, p_free: float, payments: tuple[float, ...]) -> TransitionTable:
    priorities = len(payments)

    def list_outcomes(free: int, reward: float) -> list[Outcome]:
        busy = servers - free
        probabilities = [comb(busy, k) * p_free**k * (1 - p_free) ** (busy - k) for k in range(busy + 1)]
        return [
            (probability / priorities, (free + freed) * priorities + priority, reward, False)
            for freed, probability in enumerate(probabilities)
            for priority in range(priorities)
        ]

    P = [
        [list_outcomes(free, 0), list_outcomes(free - 1, payment) if free else list_outcomes(free, 0)]
        for free in range(servers + 1)
        for payment in payments
    ]
    start = np.zeros(len(P))
    start[-priorities:] = 1 / priorities
    return TransitionTable.from_outcomes(P, start)


@lru_cache(maxsize=1)
def _create_baird() -> TransitionTable:
    dashed = [(1 / 6, upper, 0.0, False) for upper in range(6)]
    solid = [(1.0, 6, 0.0, False)]
    return TransitionTable.from_outcomes([[dashed, solid]] * 7, start=np.full(7, 1 / 7))
