"""Binary features that index the cell that contains the input, in each of several grids.

One-hot codes, state aggregation and every kind of tile coding are this one computation, on different tables.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_torch.core.compat.torch import is_vmap_batched
from rl_torch.core.leaf_functions import trace_as_leaf
from rl_torch.core.structs import FloatArray
from rl_torch.features.base import Features, as_vectors

type IntArray = NDArray[np.int64]
HASH_PRIME = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Grids:
    """On each axis, cell = floor(clip((x - low) * scale, 0, top) + offset).

    A grid's active feature is first + (origin + Σ cell * stride), the bracket hashed where it has a modulus.
    """

    n_inputs: int
    # One entry per axis:
    inputs: IntArray
    low: FloatArray
    scale: FloatArray
    top: FloatArray
    states: IntArray  # the count of valid integers from `low`, or 0 for a continuous axis
    # One row per axis, one column per grid:
    offsets: FloatArray
    strides: IntArray
    # One entry per grid:
    origin: IntArray
    modulus: IntArray
    first: IntArray
    _on_device: dict[torch.device, dict[str, Tensor]] = field(default_factory=dict, repr=False)

    def get_tensors(self, device: torch.device) -> dict[str, Tensor]:
        if device not in self._on_device:
            arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
            self._on_device[device] = {name: torch.tensor(a, device=device) for name, a in arrays.items()}
        return self._on_device[device]

    def as_vectors(self, obs: Tensor) -> Tensor:
        """States may come in a batch of any shape."""
        is_states = self.n_inputs == 1 and self.states[0] and obs.ndim > 1 and obs.shape[-1] > 1
        return obs[..., None] if is_states else as_vectors(obs, self.n_inputs)

    def create_input_error(self, axis: int, value: Any) -> ValueError:
        name, low, count = f"Input {self.inputs[axis]}", int(self.low[axis]), self.states[axis]
        if not count:
            return ValueError(f"{name} is {value}, which lies in no tile.")
        return ValueError(f"{name} must be an integer from {low} to {low + count - 1}, got {value:g}.")


class GridFeatures(Features):
    grids: Grids

    def active(self, obs: Tensor) -> Tensor:
        """The indices of the nonzero features of `obs`: `(..., n_grids)`."""
        return find_active_indices(self, obs)

    def forward(self, obs: Tensor) -> Tensor:
        return count_indices(self.active(obs), self.n_features).to(self.like)


@trace_as_leaf
def find_active_indices(features: GridFeatures, obs: Tensor) -> Tensor:
    if obs.is_mps:  # which has no float64
        return find_active_indices(features, obs.cpu()).to(obs.device)
    grids, table = features.grids, features.grids.get_tensors(obs.device)
    inputs = grids.as_vectors(obs.detach())[..., table["inputs"]].double()
    distance = inputs - table["low"]
    is_outside = (distance != distance.floor()) | (distance < 0) | (distance >= table["states"])
    is_invalid = (is_outside & (table["states"] > 0)) | inputs.isnan()
    if not is_vmap_batched(is_invalid) and is_invalid.any():  # vmap cannot branch
        location = tuple(is_invalid.nonzero()[0])
        raise grids.create_input_error(int(location[-1]), inputs[location].item())
    position = (distance * table["scale"]).clamp(min=0).minimum(table["top"])
    cells = (position[..., None] + table["offsets"]).long()
    index = table["origin"] + (cells * table["strides"]).sum(-2)
    return table["first"] + (index % HASH_PRIME % table["modulus"] if grids.modulus.any() else index)


@trace_as_leaf
def count_indices(indices: Tensor, size: int) -> Tensor:
    """How often each of 0..size-1 occurs along the last axis. Hashed tiles can collide, and then add up."""
    return indices.new_zeros(*indices.shape[:-1], size).scatter_add(-1, indices, torch.ones_like(indices))
