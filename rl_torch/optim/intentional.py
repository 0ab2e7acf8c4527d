"""Steps sized by the change in the estimate that they intend."""

import math
from typing import Any

from torch.optim.optimizer import ParamsT

from rl_torch.core.ops import Ops
from rl_torch.core.structs import Integer, Number, Positive, Real
from rl_torch.core.weight_rules import Weight, average_square, get_scaled_squares
from rl_torch.optim.base import TraceOptimizer

EPS = 1e-8
BELOW_ONE = 1 - 1e-9


class Intentional(TraceOptimizer):
    """w += η·δ·(z/d) / sqrt(σ·Σz²/d), which removes about a fraction η of the error. arXiv 2604.19033.

    d is the running size of each gradient entry, as in RMSProp, and σ the running mean of Σg²/d. δ is clipped
    to `clip` times its running size. `lr` is η: the authors use 0.25 for Q and 0.5 for V.
    """

    buffers = ("squared_gradient",)
    beta, error_beta = Number(0, BELOW_ONE), Number(0, BELOW_ONE)
    clip = Positive()
    updates = Integer()
    gradient_size = Real()
    squared_error = Real()

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.25,
        beta: float = 0.999,
        error_beta: float = 0.9998,
        clip: float = 20.0,
    ) -> None:
        super().__init__(params, lr)
        self.beta, self.error_beta, self.clip = beta, error_beta, clip
        self.squared_error = 1.0

    def update(self, ops: Ops, error: float) -> None:
        self.updates += 1
        t = float(self.updates)
        correction = 1 - self.beta**t
        gradient_size, trace_size = ops.sum_weight_terms(measure_weight, self.beta, correction)
        # A bias-corrected average, in the form that stays defined at γλ = 1.
        decay = ops.get_trace_decay()
        rate = (1 - decay) / (1 - decay**t) if decay < 1 else 1 / t
        self.gradient_size += rate * (gradient_size - self.gradient_size)

        self.squared_error += (1 - self.error_beta) * (error * error - self.squared_error)
        cap = self.clip * math.sqrt(self.squared_error / (1 - self.error_beta**t))
        clipped = min(max(error, -cap), cap)
        ops.move_scaled(clipped / max(math.sqrt(self.gradient_size * trace_size), EPS), correction, EPS)


def measure_weight(p: Weight, beta: float, correction: float) -> tuple[Any, Any]:
    average_square(p, beta)
    return get_scaled_squares(p, correction, EPS)
