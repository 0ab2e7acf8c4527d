import numpy as np
import pytest
from scipy import stats

from rl_torch.analysis.intervals import bootstrap_interval

TRIAL_COUNT = 4000  # a coverage near 95% is then measured to within 0.35 points (one standard error)
DISTRIBUTIONS = {"normal": stats.norm(), "uniform": stats.uniform(), "exponential": stats.expon()}


def measure_coverage(distribution, run_count, confidence=0.95):
    samples = distribution.rvs((run_count, TRIAL_COUNT), random_state=run_count)
    _, low, high = bootstrap_interval(samples, confidence=confidence)
    return np.mean((low <= distribution.mean()) & (distribution.mean() <= high))


@pytest.mark.parametrize("run_count", [5, 10, 30])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_coverage_is_near_95_percent(name, run_count):
    assert measure_coverage(DISTRIBUTIONS[name], run_count) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("run_count", [5, 10, 30])
def test_rare_outcome_is_covered_when_observed(run_count):
    unobserved_probability = 0.8**run_count  # no interval can detect a failure that is in none of the runs
    assert measure_coverage(stats.bernoulli(0.2), run_count) >= 0.95 - unobserved_probability


@pytest.mark.parametrize("run_count", [5, 10, 30])
def test_heavy_tail_coverage_exceeds_students_interval(run_count):
    distribution = stats.lognorm(1)
    is_student_covered = (
        stats.ttest_1samp(
            distribution.rvs((run_count, TRIAL_COUNT), random_state=run_count), distribution.mean()
        ).pvalue
        > 0.05
    )
    assert measure_coverage(distribution, run_count) > is_student_covered.mean() + 0.03


def test_confidence_sets_the_coverage():
    assert measure_coverage(stats.norm(), 30, confidence=0.8) == pytest.approx(0.8, abs=0.03)


def test_two_runs_get_students_interval():
    assert bootstrap_interval([1, 3]) == pytest.approx((2, *stats.t.interval(0.95, 1, loc=2, scale=1)))


def test_interval_follows_skew():
    mean, low, high = bootstrap_interval(stats.expon.ppf(np.linspace(0.02, 0.98, 15)))
    assert high - mean > 1.2 * (mean - low)


def test_columns_are_independent():
    samples = np.random.default_rng(0).exponential(size=(7, 3, 100))
    batched = np.array(bootstrap_interval(samples))
    assert batched.shape == (3, 3, 100)
    assert batched[:, 2, 99] == pytest.approx(bootstrap_interval(samples[:, 2, 99]))


def test_constant_single_and_infinite_samples():
    assert bootstrap_interval([-200] * 5) == (-200, -200, -200)
    np.testing.assert_equal(bootstrap_interval([4.0]), (4, np.nan, np.nan))
    _, low, _ = bootstrap_interval([[1, np.inf], [2, 0], [4, 0]])
    assert np.isnan(low).tolist() == [False, True]


def test_invalid_argument_is_named_in_the_error():
    with pytest.raises(ValueError, match="at least one run"):
        bootstrap_interval([])
    with pytest.raises(ValueError, match="confidence"):
        bootstrap_interval([1, 2], confidence=95)
