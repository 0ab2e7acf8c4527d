"""The seed of a call to `rl.train` that gives none."""

from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rl_torch.core.randomness import derive_seed

# For each head that has been trained: the last seed that was not derived, and the count of calls since.
_seed_positions: Any = WeakIdKeyDictionary()


def get_next_seed(head: nn.Module) -> int:
    """0 for a new head. For a trained one, a seed that follows from its previous run's."""
    if head not in _seed_positions:
        return 0
    base_seed, call_count = _seed_positions[head]
    return derive_seed(base_seed, call_count + 1)


def record_seed(head: nn.Module, seed: int) -> None:
    if head in _seed_positions and seed == get_next_seed(head):
        _seed_positions[head][1] += 1
    else:
        _seed_positions[head] = [seed, 0]
