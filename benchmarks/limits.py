"""What this machine could do at best, as steps per second."""

import functools
import math

import numba
import torch
from timing import measure_rates

FLOPS_PER_WEIGHT = 11  # two forward passes, one backward, the trace and the update
# Weights are read forward and backward; then the trace and the weights are each read and written.
TRANSFERS_PER_WEIGHT = 6


@functools.cache
def peak_flops():
    left, right = torch.randn(2, 384, 384)
    return 2 * 384**3 * measure_rates(lambda steps: [left @ right for _ in range(steps)][-1], seconds=0.05)[0]


@numba.njit(fastmath=True)
def _sweep(weights, traces, steps):
    for _ in range(steps):
        for i in range(len(weights)):
            weights[i] += traces[i]


def of_network(head):
    """The lower of the arithmetic limit and the memory limit, for a working set of this head's size."""
    size = sum(parameter.numel() for parameter in head.parameters())
    weights, traces = torch.zeros(size).numpy(), torch.zeros(size).numpy()
    sweeps = measure_rates(lambda steps: _sweep(weights, traces, steps), seconds=0.05)[
        0
    ]  # three transfers a weight
    arithmetic, memory = peak_flops() / (FLOPS_PER_WEIGHT * size), sweeps * 3 / TRANSFERS_PER_WEIGHT
    return min((arithmetic, "arithmetic"), (memory, "memory"))


@numba.njit
def _drive(steps):
    position, velocity = -0.5, 0.0
    for _ in range(steps):
        velocity = min(
            max(velocity + math.copysign(0.001, velocity) - 0.0025 * math.cos(3 * position), -0.07), 0.07
        )
        position = max(position + velocity, -1.2) if position < 0.5 else -0.5
    return position


def of_mountain_car():
    """Each step waits for the last one's cosine, so one run can go no faster than the bare dynamics."""
    return measure_rates(_drive, seconds=0.05)[0], "the dynamics alone"
