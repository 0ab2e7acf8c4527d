"""The step size 1/n."""

from torch.optim.optimizer import ParamsT

from rl_torch.core.ops import Ops
from rl_torch.core.weight_rules import REMAINDERS
from rl_torch.optim.base import TraceOptimizer


class SampleAverage(TraceOptimizer):
    """w += δ·z / n, where n counts each weight's visits. Sutton and Barto, section 2.4.

    A table becomes the exact running average of its targets. Where several binary features are active, as
    in tile coding, they share the step.
    """

    buffers = ("visits", *REMAINDERS)

    def __init__(self, params: ParamsT, lr: float = 1.0) -> None:
        super().__init__(params, lr)

    def update(self, ops: Ops, error: float) -> None:
        active = ops.count_visit()
        ops.move_per_visit(error / max(active, 1.0))
