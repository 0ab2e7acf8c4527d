"""Optimizers that need the error and the trace separately. Methods step them."""

from rl_torch.optim.adaptive import Adaptive
from rl_torch.optim.base import TraceOptimizer
from rl_torch.optim.intentional import Intentional
from rl_torch.optim.obgd import ObGD
from rl_torch.optim.sample_average import SampleAverage

__all__ = ["Adaptive", "Intentional", "ObGD", "SampleAverage", "TraceOptimizer"]
