"""The transitions whose updates are still to be made."""

import numpy as np

from rl_torch.core.structs import FloatArray, Integer, Struct, compiled_as
from rl_torch.core.transition import Transition
from rl_torch.core.vectors import copy, fill

ACTION, REWARD, NEXT_ACTION, TERMINATED, TRUNCATED, GREEDY, RATIO, NEXT_RATIO = range(8)
DISCOUNT, PREVIOUS_DISCOUNT, NUMBERS = range(8, 11)
SPARE_ROWS = 8  # for an update that appends more than once
HASH_MODULUS, HASH_FACTOR = 2**31 - 1, 950_706_376


def _raise_overflow(window: Window) -> None:
    raise IndexError("One update appended more transitions than a compiled window has spare rows.")


class Window(Struct):
    """A queue of transitions, oldest first. It owns copies, since environments reuse their arrays."""

    start, length = Integer(), Integer()
    position = Integer(is_transient=True)  # in `targets`, of the oldest transition
    obs_size, n_actions = Integer(), Integer()
    rows: FloatArray
    targets: FloatArray
    weights: FloatArray
    is_repeat: FloatArray
    hash_table: FloatArray

    def __init__(self, obs_size: int = 0, n_actions: int = 0) -> None:
        self.obs_size, self.n_actions = obs_size, n_actions
        self.rows = np.zeros((0, NUMBERS + 2 * obs_size + 2 * n_actions))  # a ring; its size is a power of 2
        self.grow()

    def is_nearly_full(self) -> bool:
        return self.length + SPARE_ROWS > len(self.rows)

    @compiled_as(_raise_overflow)
    def grow(self) -> None:
        rows = np.zeros((max(2 * len(self.rows), 2 * SPARE_ROWS), self.rows.shape[1]))
        rows[: len(self.rows)] = np.roll(self.rows, -self.start, axis=0)
        self.rows, self.start = rows, 0
        # By position, for methods that compute all their updates before making any:
        self.targets, self.weights, self.is_repeat = np.zeros((3, len(rows)))
        self.hash_table = np.zeros(4 * len(rows))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> Transition:
        if not -self.length <= position < self.length:
            raise IndexError("The window holds no transition at this position.")
        row = self.rows[(self.start + position + self.length * (position < 0)) & (len(self.rows) - 1)]
        next_obs, probs = NUMBERS + self.obs_size, NUMBERS + 2 * self.obs_size
        return Transition(
            row[NUMBERS:next_obs],
            int(row[ACTION]),
            float(row[REWARD]),
            row[next_obs:probs],
            int(row[NEXT_ACTION]),
            bool(row[TERMINATED]),
            bool(row[TRUNCATED]),
            bool(row[TERMINATED] + row[TRUNCATED]),
            bool(row[GREEDY]),
            float(row[RATIO]),
            float(row[NEXT_RATIO]),
            row[probs : probs + self.n_actions],
            row[probs + self.n_actions :],
            float(row[DISCOUNT]),
            float(row[PREVIOUS_DISCOUNT]),
        )

    def append(self, t: Transition) -> None:
        if self.length == len(self.rows):
            self.grow()
        row = self.rows[(self.start + self.length) & (len(self.rows) - 1)]
        row[ACTION], row[REWARD], row[NEXT_ACTION] = t.action, t.reward, t.next_action
        row[TERMINATED], row[TRUNCATED], row[GREEDY] = t.terminated, t.truncated, t.greedy
        row[RATIO], row[NEXT_RATIO] = t.ratio, t.next_ratio
        row[DISCOUNT], row[PREVIOUS_DISCOUNT] = t.discount, t.previous_discount
        self.length += 1
        stored = self[-1]
        copy(stored.obs, t.obs)
        copy(stored.next_obs, t.next_obs)
        copy(stored.next_probs, t.next_probs)
        copy(stored.next_mask, t.next_mask)

    def pop(self) -> Transition:
        """Removes the oldest, whose arrays stay valid until the next `append`."""
        oldest = self[0]
        self.start, self.length = (self.start + 1) & (len(self.rows) - 1), self.length - 1
        return oldest

    def clear(self) -> None:
        self.start = self.length = 0

    def take_target(self) -> tuple[float, float]:
        """Removes any repeats from the front. Returns the target and the weight of the next one."""
        while self.is_repeat[self.position]:
            self.is_repeat[self.position], self.position = 0.0, self.position + 1
            self.pop()
        self.position += 1
        return float(self.targets[self.position - 1]), float(self.weights[self.position - 1])

    def mark_repeats(self) -> int:
        """Marks each transition whose observation and action occur earlier. Returns how many."""
        hash_table = self.hash_table[: 4 * self.length]  # an open-addressed hash table of positions
        fill(hash_table, -1.0)
        count = 0
        for position in range(self.length):
            t = self[position]
            key = t.action
            for number in t.obs:
                key = (key + int(number) % HASH_MODULUS) * HASH_FACTOR % HASH_MODULUS
            slot = key * len(hash_table) // HASH_MODULUS
            while hash_table[slot] >= 0 and not _is_same_visit(self[int(hash_table[slot])], t):
                slot = (slot + 1) % len(hash_table)
            self.is_repeat[position] = hash_table[slot] >= 0
            count += int(self.is_repeat[position])
            hash_table[slot] = position
        return count


def _is_same_visit(first: Transition, second: Transition) -> bool:
    for i in range(len(first.obs)):
        if first.obs[i] != second.obs[i]:
            return False
    return first.action == second.action
