"""Neural network heads."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_torch.core import validation
from rl_torch.core.validation import check_integer, check_number, check_size_limit
from rl_torch.features import Raw
from rl_torch.heads.base import ValueHead, as_features, count_normalized_inputs

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
KERNEL_SIZE = 3


class MLPValue(ValueHead):
    """A multilayer perceptron.

    `layer_norm`, `sparsity=0.9`, `normalize` and `scale_rewards` together are the streaming recipe of
    Elsayed, Vasan and Mahmood (arXiv 2410.14606).

    Args:
        n_inputs: The number of inputs, or a feature module.
        hidden: The width of each hidden layer.
        n_actions: The number of action values, or None for a state value.
        activation: "relu", "leaky_relu", "tanh", "sigmoid", "elu", "gelu" or "silu".
        layer_norm: Whether a layer norm with no parameters precedes each activation.
        sparsity: The fraction of each unit's incoming weights that start at zero.
        normalize: Whether to standardise the inputs by their running statistics.
        scale_rewards: Whether to learn in units of the discounted return's standard deviation.
    """

    def __init__(
        self,
        n_inputs: nn.Module | int,
        hidden: Sequence[int] | int = (64, 64),
        n_actions: int | None = None,
        *,
        activation: str = "leaky_relu",
        layer_norm: bool = False,
        sparsity: float = 0.0,
        normalize: bool = False,
        scale_rewards: bool = False,
    ) -> None:
        features: Any = as_features(n_inputs, constant=False)
        normalized_count = count_normalized_inputs(features, normalize)
        super().__init__(n_actions, normalize=normalized_count, scale_rewards=scale_rewards)
        layers = _create_dense_layers(features.n_features, hidden, self.n_outputs, activation, layer_norm)
        self.features, self.layers = features, nn.Sequential(*layers)
        _initialize_sparse(self, sparsity)

    def estimate(self, inputs: Tensor) -> Tensor:
        return self.layers(self.features(inputs))


class ConvValue(ValueHead):
    """A 3×3 convolution and an MLP, for small images of `shape` (height, width, channels), as MinAtar's.

    With `channels_first`, `shape` is (channels, height, width). The argument `channels` is the number of
    filters, and the others are those of `MLPValue`.
    """

    channels_first = False

    def __init__(
        self,
        shape: Sequence[int],
        channels: int = 16,
        hidden: Sequence[int] | int = (128,),
        n_actions: int | None = None,
        *,
        activation: str = "leaky_relu",
        layer_norm: bool = False,
        sparsity: float = 0.0,
        normalize: bool = False,
        scale_rewards: bool = False,
        channels_first: bool = False,
    ) -> None:
        if shape is None or len(shape) != 3 or min(shape[1:] if channels_first else shape[:2]) < KERNEL_SIZE:
            layouts = "(height, width, channels), or (channels, height, width) with channels_first=True"
            actual = f"{shape} and {channels_first=}"
            raise ValueError(f"ConvValue needs images of {layouts}, 3×3 or more, got {actual}.")
        shape = tuple(check_integer("shape", side) for side in shape)
        depth, height, width = shape if channels_first else (shape[2], *shape[:2])
        features = Raw(math.prod(shape), constant=False)
        normalized_count = count_normalized_inputs(features, normalize)
        super().__init__(n_actions, normalize=normalized_count, scale_rewards=scale_rewards)
        self.shape, self.features, self.channels_first = shape, features, channels_first
        channels = check_integer("channels", channels, high=validation.MAX_HIDDEN_UNITS)
        units = channels * (height - KERNEL_SIZE + 1) * (width - KERNEL_SIZE + 1)
        dense = _create_dense_layers(units, hidden, self.n_outputs, activation, layer_norm)
        convolution = nn.Conv2d(depth, channels, KERNEL_SIZE), nn.Flatten()
        self.layers = nn.Sequential(*convolution, *_create_activation(units, activation, layer_norm), *dense)
        _initialize_sparse(self, sparsity)

    def estimate(self, inputs: Tensor) -> Tensor:
        images = self.features(inputs).reshape(-1, *self.shape)
        return self.layers(images if self.channels_first else images.permute(0, 3, 1, 2))


def _create_activation(units: int, activation: str, layer_norm: bool) -> list[nn.Module]:
    norm = [nn.LayerNorm(units, elementwise_affine=False)] if layer_norm else []
    return [*norm, ACTIVATIONS[activation]()]


def _create_dense_layers(
    n_inputs: int, hidden: Sequence[int] | int, n_outputs: int, activation: str, layer_norm: bool
) -> list[nn.Module]:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}.")
    hidden = hidden if isinstance(hidden, Sequence) else [hidden]
    widths = [n_inputs, *(check_integer("hidden", n, high=validation.MAX_HIDDEN_UNITS) for n in hidden)]
    weight_count = sum((fan_in + 1) * units for fan_in, units in itertools.pairwise([*widths, n_outputs]))
    check_size_limit("weights", weight_count, validation.MAX_WEIGHTS, "Use fewer hidden units.")
    layers: list[nn.Module] = []
    for fan_in, units in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, units), *_create_activation(units, activation, layer_norm)]
    return [*layers, nn.Linear(widths[-1], n_outputs)]


@torch.no_grad()
def _initialize_sparse(head: nn.Module, sparsity: float) -> None:
    """Zeroes the biases and the fraction `sparsity` of each unit's incoming weights, keeping at least one."""
    if check_number("sparsity", sparsity, 0, 1) == 0:
        return
    for layer in head.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            incoming = layer.weight.flatten(1)
            zero_count = min(math.ceil(sparsity * incoming.shape[1]), incoming.shape[1] - 1)
            incoming.scatter_(1, torch.rand_like(incoming).argsort(1)[:, :zero_count], 0.0)
            if layer.bias is not None:
                layer.bias.zero_()
