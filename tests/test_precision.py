"""Running means stay exact in float32, where a step of 1/n falls below the rounding error."""

import numpy as np
import pytest
import torch
from support import create_sgd

import rl_torch as rl

RETURNS = 100.0 + (np.random.default_rng(0).random(1500) < 0.1)
PRIOR_COUNT = 2**24  # where adding 1 to a float32 has no effect


def create_table(cls):
    if cls == "large":  # which autograd updates sparsely
        return rl.LinearValue(rl.OneHot(20_000), initial_weight=100.0)
    return rl.LinearValue(rl.OneHot(2), initial_weight=100.0)


class OwnSampleAverage(rl.optim.SampleAverage):
    """A subclass has the dense kernels."""


@pytest.mark.parametrize(
    ("requested", "size", "cls"),
    [
        ("autograd", "small", rl.optim.SampleAverage),
        ("autograd", "large", rl.optim.SampleAverage),
        ("compiled", "small", rl.optim.SampleAverage),
        ("compiled", "small", OwnSampleAverage),
    ],
)
def test_sample_average_continues_beyond_the_float32_integers(requested, size, cls):
    head = create_table(size)
    optimizer = cls(head.parameters())
    optimizer.state[head.weight]["visits"] = torch.full_like(head.weight, PRIOR_COUNT)
    method = rl.GradientMC(head, optimizer, gamma=1.0, engine=requested)
    returns = 100 + 20 * (RETURNS - 100)  # each moves the mean by under a sixth of float32's spacing
    for sample in returns.tolist():
        method.step(0, sample, 0, True)
    expected = (100 * PRIOR_COUNT + returns.sum()) / (PRIOR_COUNT + len(returns))
    assert expected > 100.0001 and head.weight[0, 0].item() == pytest.approx(expected, abs=8e-6)
    assert optimizer.state[head.weight]["visits"][0, 0] == PRIOR_COUNT + len(returns)


def test_sample_average_is_the_sample_mean_of_many_returns():
    returns = np.tile(RETURNS, 200)
    method = rl.GradientMC(
        head := create_table("small"), rl.optim.SampleAverage(head.parameters()), gamma=1.0
    )
    for sample in returns.tolist():
        method.step(0, sample, 0, True)
    assert head.weight[0, 0].item() == pytest.approx(returns.mean(), abs=2e-5)


def test_sample_average_in_half_precision_counts_and_reloads():
    def create_method():
        head = create_table("small").bfloat16()
        return rl.GradientMC(head, rl.optim.SampleAverage(head.parameters()), gamma=1.0)

    method, returns = create_method(), np.repeat([64.0, 128.0], 300)
    for index, sample in enumerate(returns.tolist()):
        method.step(0, sample, 0, True)
        if index == 400:
            state, method = method.state_dict(), create_method()
            method.load_state_dict(state)
            torch.testing.assert_close(method.state_dict()["optimizer"]["state"], state["optimizer"]["state"])
    assert method.head.weight[0, 0] == returns.mean()


def test_the_heads_statistics_still_move_after_many_steps(engine):
    head, count, prior_count = rl.MLPValue(1, (4,), normalize=True, scale_rewards=True), 600, 40_000_000
    for moments in (head.observation_moments, head.return_moments):
        moments.count.fill_(prior_count), moments.mean.fill_(100.0), moments.variance.fill_(4.0)
    method = rl.TDLambda(head, create_sgd(head, 0), gamma=0.0, lam=0.0, engine=engine)
    for _ in range(count):
        method.step([103.0], 103.0, None, True)
    fraction = count / (prior_count + count)  # the moments of a mixture of two distributions
    for moments in (head.observation_moments, head.return_moments):
        assert moments.mean.item() == pytest.approx(100 + 3 * fraction, abs=4e-6)
        assert moments.variance.item() == pytest.approx((1 - fraction) * (4 + 9 * fraction), abs=5e-7)


def test_the_incremental_mean_of_float32_tensors_still_moves():
    mean = rl.IncrementalMean()
    mean.update(torch.tensor([100.0]))
    mean.count = PRIOR_COUNT
    for _ in range(1000):
        mean.update(torch.tensor([110.0]))
    assert mean.mean.item() == pytest.approx(100 + 10 * 1000 / (PRIOR_COUNT + 1000), abs=8e-6)


def test_equal_first_returns_of_a_vector_environment_set_no_reward_scale():
    """Their deviation of 0 would multiply the first update by 10,000."""
    results = []
    for copies in (1, 3):
        torch.manual_seed(0)
        method = rl.TDLambda(
            head := rl.MLPValue(1, (4,), scale_rewards=True), create_sgd(head), gamma=0.9, lam=0
        )
        method.step(np.ones((copies, 1)), [1.0] * copies, np.zeros((copies, 1)), [False] * copies)
        results.append(head.state_dict() | {"return_moments.count": None})
    torch.testing.assert_close(*results)
