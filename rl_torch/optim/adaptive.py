"""RMSProp-like scaling on the trace's own time scale."""

from torch.optim.optimizer import ParamsT

from rl_torch.core.ops import Ops
from rl_torch.core.structs import Positive
from rl_torch.optim.base import TraceOptimizer


class Adaptive(TraceOptimizer):
    """ν = γλν + (1 − γλ)g², w += η·clip(δ, −1, 1)·z / (√ν + ε).

    Gogianu, Lutu and Pascanu, arXiv 2605.06764.
    """

    buffers = ("squared_gradient",)
    eps = Positive()

    def __init__(self, params: ParamsT, lr: float = 4.6e-4, eps: float = 0.1) -> None:
        super().__init__(params, lr)
        self.eps = eps

    def update(self, ops: Ops, error: float) -> None:
        ops.average_squares(ops.get_trace_decay())
        ops.move_scaled(min(max(error, -1.0), 1.0), 1.0, self.eps)
