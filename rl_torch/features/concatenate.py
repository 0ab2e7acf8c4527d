"""The concatenation of feature maps."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.core import spaces
from rl_torch.core.validation import check_integer
from rl_torch.features.base import Features
from rl_torch.features.discrete import OneHot
from rl_torch.features.raw import Raw


class Concatenate(Features):
    """The features of each module in `parts`, in order. The result is binary if every part is.

    `inputs` lists, for each part, the indices of the observation that it receives. The default is all.
    """

    def __init__(self, *parts: nn.Module, inputs: Sequence[Sequence[int]] | None = None) -> None:
        super().__init__()
        if not (parts and all(isinstance(part, nn.Module) and hasattr(part, "n_features") for part in parts)):
            raise ValueError("Concatenate takes one or more feature modules, each with n_features.")
        if inputs is not None and len(inputs) != len(parts):
            raise ValueError(f"inputs needs one list for each of the {len(parts)} parts, got {len(inputs)}.")
        self.parts: Any = nn.ModuleList(parts)
        self.inputs = None if inputs is None else [[check_integer("inputs", i, 0) for i in r] for r in inputs]
        *self.starts, self.n_features = np.cumsum([0, *(part.n_features for part in self.parts)]).tolist()

    @classmethod
    def for_space(cls, space: gym.Space[Any]) -> Self:
        """A one-hot code for each discrete input with over two values, then the other inputs unchanged."""
        bounds = spaces.get_bounds(space)
        is_categorical = bounds.is_discrete & (bounds.high - bounds.low > 1)
        inputs = [[i] for i in np.flatnonzero(is_categorical).tolist()]
        ranges = [(int(bounds.high[i] - bounds.low[i]) + 1, int(bounds.low[i])) for [i] in inputs]
        parts: list[nn.Module] = [OneHot(count, start) for count, start in ranges]
        if raw_inputs := np.flatnonzero(~is_categorical).tolist():
            parts.append(Raw(len(raw_inputs), constant=not parts))
            inputs.append(raw_inputs)
        return cls(*parts, inputs=inputs)

    def split_inputs(self, obs: Tensor) -> Iterator[tuple[Any, Tensor]]:
        for index, part in enumerate(self.parts):
            yield part, obs if self.inputs is None else obs.reshape(obs.shape[0], -1)[:, self.inputs[index]]

    def active(self, obs: Tensor) -> Tensor:
        parts = zip(self.split_inputs(obs), self.starts, strict=True)
        return torch.cat([part.active(inputs) + start for (part, inputs), start in parts], -1)

    def forward(self, obs: Tensor) -> Tensor:
        return torch.cat([part(inputs) for part, inputs in self.split_inputs(obs)], -1)
