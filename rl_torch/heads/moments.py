"""Running statistics, kept as buffers of a head."""

import torch
from torch import Tensor, nn

from rl_torch.core.compensated import add_compensated

VARIANCE_FLOOR = 1e-8


class RunningMoments(nn.Module):
    """The mean and standard deviation, by Welford's method. `deviation` is 1 until there are two samples."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.zeros(size))
        self.register_buffer("deviation", torch.ones(size))

    @torch.no_grad()
    def update(self, batch: Tensor, remainders: Tensor) -> None:
        """`remainders` has one row for the rounding error of `mean`, and one for that of `variance`."""
        batch = batch.to(remainders.dtype).to(remainders.device)
        self.count += len(batch)
        residual = batch - self.mean
        add_compensated(self.mean, remainders[0], residual.sum(0) / self.count)
        change = (residual * (batch - self.mean) - self.variance).sum(0) / self.count
        add_compensated(self.variance, remainders[1], change)
        unbiased = self.variance * (self.count / (self.count - 1).to(remainders.dtype))
        # A vector environment's first returns are often all equal, which says nothing about their scale.
        is_known = (self.count > len(batch)) | (self.variance > 0)
        self.deviation.copy_(torch.where(is_known, (unbiased + VARIANCE_FLOOR).sqrt(), 1.0))

    def forward(self, batch: Tensor) -> Tensor:
        return (batch - self.mean) / self.deviation
