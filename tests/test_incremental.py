import io

import numpy as np
import pytest
import torch

from rl_torch.analysis.incremental import IncrementalMean

CONVERTERS = {"number": lambda row: row[0], "array": np.array, "tensor": torch.tensor}


def update_all(mean, samples):
    for sample in samples:
        mean.update(sample)
    return mean


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_default_step_size_gives_the_sample_mean(convert):
    rows = np.random.default_rng(0).integers(-9, 9, size=(50, 3))
    mean = update_all(IncrementalMean(), map(convert, rows))
    assert mean.count == 50
    np.testing.assert_allclose(mean.mean, convert(rows.mean(axis=0)), atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_constant_step_size_gives_the_recency_weighted_average(seed):
    rng = np.random.default_rng(seed)
    alpha, n, initial = rng.uniform(0.01, 1), rng.integers(1, 30), rng.normal()
    samples = rng.normal(size=n)
    weighted = alpha * (1 - alpha) ** (n - np.arange(1, n + 1)) * samples  # equation 2.6
    from_initial = (1 - alpha) ** n * initial + weighted.sum()
    from_first_sample = (1 - alpha) ** (n - 1) * samples[0] + weighted[1:].sum()
    assert update_all(IncrementalMean(alpha, initial=initial), samples).mean == pytest.approx(from_initial)
    assert update_all(IncrementalMean(alpha), samples).mean == pytest.approx(from_first_sample)


@pytest.mark.parametrize(
    "sample", [[1, np.nan], np.array([np.inf, 0]), torch.tensor([0, -np.inf]), 1.0, [1, 2, 3], "1", None]
)
def test_invalid_sample_raises_and_changes_nothing(sample):
    mean = update_all(IncrementalMean(), [[1, 2]])
    with pytest.raises((ValueError, TypeError), match="A sample must"):
        mean.update(sample)
    assert (mean.count, mean.mean.tolist()) == (1, [1, 2])


@pytest.mark.parametrize("step_size", [0, -0.1, 1.5, np.nan])
def test_invalid_step_size_raises(step_size):
    with pytest.raises(ValueError, match="step_size"):
        IncrementalMean(step_size)


def test_mean_is_a_detached_copy():
    sample = torch.ones(2, requires_grad=True)
    mean = IncrementalMean().update(sample)
    sample.data.zero_()
    assert (mean.tolist(), mean.requires_grad) == ([1, 1], False)


@pytest.mark.parametrize("step_size", [None, 0.1])
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_restored_mean_continues_identically(convert, step_size):
    samples = [convert(row) for row in np.random.default_rng(0).normal(size=(10, 2))]
    file = io.BytesIO()
    torch.save(update_all(IncrementalMean(step_size), samples[:5]).state_dict(), file)
    resumed = IncrementalMean()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    uninterrupted = update_all(IncrementalMean(step_size), samples)
    assert type(update_all(resumed, samples[5:]).mean) is type(uninterrupted.mean)
    np.testing.assert_array_equal(resumed.mean, uninterrupted.mean)
