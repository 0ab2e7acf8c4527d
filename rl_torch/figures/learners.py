"""The book's setup: a linear head, a method, and plain SGD."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import rl_torch as rl
from rl_torch.analysis.intervals import FloatArray

Algorithm = Callable[..., rl.Method]  # a method's class, with its settings bound by `partial`

ONE_STEP = partial(rl.TDLambda, lam=0.0)  # TD(0) for state values, and SARSA for action values


def build_method(algorithm: Algorithm, head: nn.Module, alpha: float, gamma: float = 1.0) -> rl.Method:
    return algorithm(head, torch.optim.SGD(head.parameters(), lr=alpha), gamma=gamma)


def copy_weights(head: rl.LinearValue) -> FloatArray:
    """Of a state-value head."""
    return head.weight.detach().numpy()[0].astype(np.float64)


@torch.no_grad()
def compute_values(head: nn.Module, observations: NDArray[Any]) -> FloatArray:
    return head(torch.from_numpy(observations)).double().numpy()
