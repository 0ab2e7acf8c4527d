"""Overshooting-bounded gradient descent."""

from torch.optim.optimizer import ParamsT

from rl_torch.core.ops import Ops
from rl_torch.core.structs import Positive
from rl_torch.optim.base import TraceOptimizer


class ObGD(TraceOptimizer):
    """w += αδz / max(1, ακ·max(|δ|, 1)·‖z‖₁). Elsayed, Vasan and Mahmood, arXiv 2410.14606."""

    kappa = Positive()

    def __init__(self, params: ParamsT, lr: float = 1.0, kappa: float = 2.0) -> None:
        super().__init__(params, lr)
        self.kappa = kappa

    def update(self, ops: Ops, error: float) -> None:
        overshoot = self.kappa * max(abs(error), 1.0) * ops.trace_size()
        ops.move(error / max(overshoot, 1.0))
