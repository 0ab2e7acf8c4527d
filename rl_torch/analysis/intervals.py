"""Confidence intervals for a mean over runs."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]

RESAMPLE_COUNT = 2000
COLUMN_BLOCK_SIZE = 256  # keeps the resampled statistics in the processor's cache
MAX_WIDTH_FACTOR = 2.0  # times Student's interval
MIN_BOOTSTRAP_RUNS = 4  # fewer runs have too few distinct resamples, and get Student's interval
TINY = np.finfo(np.float64).tiny


def bootstrap_interval(
    samples: ArrayLike, *, confidence: float = 0.95, seed: int = 0
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The mean of `samples` over axis 0, which indexes runs, and the bounds of its bootstrap-t interval.

    The usual percentile bootstrap is far too narrow for a few runs. Bootstrap-t is not, and it follows skew,
    but ties make it erratic, so each side is held between one and two times that of Student's interval.
    The bounds are NaN for a single run, and wherever a sample is not finite.
    """
    from scipy.special import stdtrit

    values = np.asarray(samples, dtype=np.float64)
    if values.ndim == 0 or len(values) == 0:
        raise ValueError(f"samples needs at least one run along axis 0, got the shape {values.shape}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95, got {confidence!r}.")
    run_count, tail = len(values), (1 - confidence) / 2
    with np.errstate(all="ignore"):
        mean = values.mean(0)
        if run_count == 1:
            return mean, mean * np.nan, mean * np.nan
        deviations = values - mean
        standard_error = np.sqrt((deviations**2).sum(0) / (run_count - 1) / run_count)
        quantiles = _compute_t_quantiles(deviations.reshape(run_count, -1), tail, seed)
        student = stdtrit(run_count - 1, 1 - tail)
        max_quantile = MAX_WIDTH_FACTOR * student if run_count >= MIN_BOOTSTRAP_RUNS else student
        below, above = quantiles.reshape(2, *mean.shape).clip(student, max_quantile) * standard_error
        return mean, mean - below, mean + above


def bound_unseen_rate(run_count: int, confidence: float = 0.95) -> float:
    """The upper bound on the rate p of an outcome that no run showed: (1 − p)ⁿ = 1 − confidence."""
    return 1 - (1 - confidence) ** (1 / run_count)


def _compute_t_quantiles(deviations: FloatArray, tail: float, seed: int) -> FloatArray:
    """The distance of each column's lower and upper bound from its mean, in standard errors."""
    run_count, columns = deviations.shape
    counts = np.random.default_rng(seed).multinomial(run_count, [1 / run_count] * run_count, RESAMPLE_COUNT)
    weights = counts.T / run_count
    rank, quantiles = int(tail * RESAMPLE_COUNT), np.empty((2, columns))
    for start in range(0, columns, COLUMN_BLOCK_SIZE):
        block = slice(start, start + COLUMN_BLOCK_SIZE)
        means, squares = deviations[:, block].T @ weights, deviations[:, block].T ** 2 @ weights
        variances = np.maximum(squares - means**2, 1e-12 * squares + TINY)  # a resample may be all one value
        statistics = np.sort((means / np.sqrt(variances)).astype(np.float32)) * math.sqrt(run_count - 1)
        quantiles[:, block] = statistics[:, -1 - rank], -statistics[:, rank]
    return quantiles
