"""Tile coding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_torch.core.validation import MAX_TILINGS, MAX_WEIGHTS, check_integer, check_size_limit
from rl_torch.features.base import BoundedFeatures
from rl_torch.features.grid import HASH_PRIME, GridFeatures, Grids

MAX_TILES = 2**21  # over all inputs, so that a hashed index stays exact in float64
HASH_GENERATOR = 950_706_376  # a full-period multiplier for HASH_PRIME


class TileCoding(GridFeatures, BoundedFeatures):
    """Overlapping grids, each with one active tile. Sutton and Barto, section 9.5.4.

    Args:
        low, high: The bounds of each input. Inputs outside them are clipped.
        tilings: The number of grids, which are offset by (1, 3, 5, ...) / `tilings` of a tile.
        tiles: The number of tiles from `low` to `high`, for all inputs or for each.
        hash_size: If given, the number of features that all tiles are hashed to.
        per_dimension: Tiles each input separately, so that the size is a sum over inputs, not a product.
    """

    def __init__(
        self,
        low: Any,
        high: Any,
        tilings: int = 8,
        tiles: int | Sequence[int] = 8,
        hash_size: int | None = None,
        per_dimension: bool = False,
    ) -> None:
        super().__init__(low, high)
        low, high = self.box
        self.tilings = tilings = check_integer("tilings", tilings, high=MAX_TILINGS)
        counts = self.broadcast_counts("tiles", tiles, high=MAX_TILES // len(low))
        cells = [count + (tilings > 1) for count in counts]  # an offset tiling overhangs by one tile
        groups = [[i] for i in range(len(low))] if per_dimension else [list(range(len(low)))]
        sizes = [math.prod(cells[i] for i in group) for group in groups for _ in range(tilings)]
        check_size_limit("inputs × tilings", len(low) * len(sizes), 2**24, "Use fewer tilings, or an MLP.")
        is_hashed = hash_size is not None
        size = check_integer("hash_size", hash_size) if is_hashed else sum(sizes)
        remedy = "Use fewer tiles, a smaller hash_size, or per_dimension."
        self.n_features = check_size_limit("tiles", size, MAX_WEIGHTS, remedy)

        offsets, strides = np.zeros((len(low), len(sizes))), np.zeros((len(low), len(sizes)), np.int64)
        for index, group in enumerate(groups):
            grids = slice(index * tilings, (index + 1) * tilings)
            for rank, i in enumerate(group):
                offsets[i, grids] = np.arange(tilings) * (2 * rank + 1) % tilings / tilings
                stride = math.prod(cells[j] for j in group[rank + 1 :])
                strides[i, grids] = _get_multiplier(i) if is_hashed else stride
        self.grids = Grids(
            n_inputs=len(low),
            inputs=np.arange(len(low)),
            low=low,
            scale=counts / (high - low),
            top=np.nextafter(np.array(counts, np.float64), 0),
            states=np.zeros(len(low), np.int64),
            offsets=offsets,
            strides=strides,
            origin=np.array([_get_multiplier(len(low) + k) if is_hashed else 0 for k in range(len(sizes))]),
            modulus=np.full(len(sizes), self.n_features if is_hashed else 0),
            first=np.zeros(len(sizes), np.int64) if is_hashed else np.cumsum([0, *sizes[:-1]]),
        )


def _get_multiplier(index: int) -> int:
    """A multiplier of the universal hash (Σ multiplier * cell) mod prime, the same in every process."""
    return pow(HASH_GENERATOR, index + 1, HASH_PRIME)
