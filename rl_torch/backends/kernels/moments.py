"""The kernel that updates a head's running statistics."""

import math
from typing import Any

import numpy as np
import torch

from rl_torch.backends.estimator import Estimator
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.kernel import Kernel
from rl_torch.compiler.simd import offset_pointer
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import Integer, Struct
from rl_torch.heads.moments import VARIANCE_FLOOR, RunningMoments
from rl_torch.heads.statistics import TrackedMoments


def add_compensated(totals: Any, remainders: Any, index: int, increment: float) -> float:
    """The kernel of `rl_torch.core.compensated.add_compensated`, for one element. Returns the exact sum."""
    previous, increment = np.float64(totals[index]), increment + remainders[index]
    totals[index] = previous + increment
    remainders[index] = increment - (totals[index] - previous)
    return previous + increment


class MomentsKernel(Struct):
    """The kernel of `RunningMoments.update`, on that module's buffers. With no module it does nothing."""

    batch_size = Integer()

    def __init__(self, estimator: Estimator, attribute: str, aliases: Aliases) -> None:
        self.batch_size, dtype = estimator.instance_count, estimator.get_dtype_reference().dtype
        empty = TrackedMoments(RunningMoments(0).to(dtype), torch.zeros(2, 0, dtype=dtype))
        [(moments, remainders)] = estimator.get_statistics(attribute) or [empty]
        buffers = moments.count, moments.mean, moments.variance, moments.deviation
        self.count, self.mean, self.variance, self.deviation = (aliases.get(b).numpy() for b in buffers)
        self.mean_remainder, self.variance_remainder = aliases.get(remainders).numpy()
        if not all(buffer.is_contiguous() and buffer.shape == moments.mean.shape for buffer in buffers[1:]):
            raise CompileError("The buffers of the head's statistics differ in shape or are not contiguous.")
        self.sample = np.zeros(len(self.mean))

    def create_kernel(self) -> Kernel:
        """It compiles apart, so that a head with no statistics does not wait for it."""
        return Kernel(self, "update" if len(self.mean) else "skip_update")

    def skip_update(self) -> None:
        pass

    def update(self) -> None:
        self.count[0] += 1
        count, mean, variance = self.count[0], offset_pointer(self.mean, 0), offset_pointer(self.variance, 0)
        rate, unbiasing = 1 / count, count / (count - 1)
        for i in range(len(self.mean)):
            sample, previous_variance = self.sample[i], variance[i]
            difference = sample - mean[i]
            new_mean = add_compensated(mean, offset_pointer(self.mean_remainder, 0), i, difference * rate)
            change = (difference * (sample - new_mean) - previous_variance) * rate
            add_compensated(variance, offset_pointer(self.variance_remainder, 0), i, change)
            unbiased = (previous_variance + change) * unbiasing  # which need not wait for the compensation
            # A vector environment's first samples are often all equal, which says nothing of their scale.
            is_known = count > self.batch_size or (count > 1 and unbiased > (1e-6 * new_mean) ** 2)
            self.deviation[i] = math.sqrt(unbiased + VARIANCE_FLOOR) if is_known else 1.0
