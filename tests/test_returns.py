from functools import partial

import numpy as np
import pytest
import torch

from rl_torch.analysis.returns import discounted_returns, lambda_returns, n_step_returns

LAST_STEP_FLAGS = [False, False, True]
RETURN_FUNCTIONS = [discounted_returns, partial(n_step_returns, n=3), partial(lambda_returns, lam=0.7)]


def create_random_steps(seed, shape):
    generator = torch.Generator().manual_seed(seed)
    rewards, next_values = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    terminated, truncated = torch.rand(2, *shape, generator=generator) < 0.08
    return rewards, next_values, {"terminated": terminated, "truncated": truncated}


def compute_reference_returns(rewards, next_values, gamma, n, terminated, truncated):
    returns = np.zeros(len(rewards))
    for t in range(len(rewards)):
        for k in range(t, min(t + n, len(rewards))):
            returns[t] += gamma ** (k - t) * rewards[k]
            if terminated[k] or truncated[k]:
                break
        if not terminated[k]:
            returns[t] += gamma ** (k - t + 1) * next_values[k]
    return returns


@pytest.mark.parametrize("compute_returns", RETURN_FUNCTIONS)
def test_truncation_bootstraps_unless_the_step_is_also_terminal(compute_returns):
    assert compute_returns([1], [10], gamma=0.9, truncated=[True]).item() == pytest.approx(1 + 0.9 * 10)
    assert compute_returns([1], [10], gamma=0.9, truncated=[True], terminated=[True]).item() == 1


@pytest.mark.parametrize(
    ("n", "flag", "expected"),
    [
        (2, "terminated", [1 + 2 / 2 + 10 / 4, 2 + 3 / 2, 3]),
        (2, "truncated", [1 + 2 / 2 + 10 / 4, 2 + 3 / 2 + 10 / 4, 3 + 10 / 2]),
        (5, "terminated", [1 + 2 / 2 + 3 / 4, 2 + 3 / 2, 3]),
        (5, "truncated", [1 + 2 / 2 + 3 / 4 + 10 / 8, 2 + 3 / 2 + 10 / 4, 3 + 10 / 2]),
    ],
)
def test_n_step_window_shrinks_at_the_episode_end(n, flag, expected):
    assert (
        n_step_returns([1, 2, 3], [10, 10, 10], gamma=0.5, n=n, **{flag: LAST_STEP_FLAGS}).tolist()
        == expected
    )


def test_integer_rewards_give_fractional_returns():
    assert discounted_returns(torch.tensor([1, 1, 1]), gamma=0.5).tolist() == [1 + 1 / 2 + 1 / 4, 1.5, 1]


@pytest.mark.parametrize("length", [1, 2, 3, 8, 13, 22])
def test_every_return_matches_its_definition(length):
    rewards, next_values, flags = create_random_steps(length, (length,))
    gamma, lam = 0.9, 0.6
    as_lists = {name: flag.tolist() for name, flag in flags.items()}
    by_n = [
        compute_reference_returns(rewards.tolist(), next_values.tolist(), gamma, n, **as_lists)
        for n in range(1, length + 2)
    ]
    for n, expected in enumerate(by_n, 1):
        np.testing.assert_allclose(n_step_returns(rewards, next_values, gamma=gamma, n=n, **flags), expected)
    np.testing.assert_allclose(discounted_returns(rewards, next_values, gamma=gamma, **flags), by_n[-1])
    mixture = (1 - lam) * lam ** np.arange(length) @ by_n[:-1] + lam**length * by_n[-1]  # equation 12.3
    np.testing.assert_allclose(lambda_returns(rewards, next_values, gamma=gamma, lam=lam, **flags), mixture)


@pytest.mark.parametrize("compute_returns", RETURN_FUNCTIONS)
def test_batch_matches_its_sequences_on_any_axis(compute_returns):
    rewards, next_values, flags = create_random_steps(0, (2, 11, 3))
    batch = compute_returns(rewards, next_values, gamma=0.9, dim=-2, **flags)
    index = (1, slice(None), 2)
    unbatched = compute_returns(
        rewards[index], next_values[index], gamma=0.9, **{k: v[index] for k, v in flags.items()}
    )
    torch.testing.assert_close(batch[index], unbatched)
    assert compute_returns(torch.zeros(0, 3), torch.zeros(0, 3), gamma=0.9).shape == (0, 3)


@pytest.mark.parametrize("compute_returns", RETURN_FUNCTIONS)
def test_nan_does_not_cross_an_episode_boundary(compute_returns):
    next_values = torch.tensor([1, np.nan, np.nan, np.nan], requires_grad=True)
    result = compute_returns([1, 1, 1, np.nan], next_values, gamma=0.9, terminated=[0, 1, 0, 0], detach=False)
    result[:2].sum().backward()
    assert result[:2].isfinite().all()
    assert next_values.grad[1:].tolist() == [0, 0, 0]


@pytest.mark.parametrize("compute_returns", RETURN_FUNCTIONS)
def test_gradients_flow_only_without_detach(compute_returns):
    rewards, next_values, flags = create_random_steps(1, (7, 2))
    inputs = (rewards.requires_grad_(), next_values.requires_grad_())
    assert not compute_returns(*inputs, gamma=0.9, **flags).requires_grad
    assert torch.autograd.gradcheck(
        partial(compute_returns, gamma=0.9, detach=False, **flags), inputs, fast_mode=True
    )


def test_long_sequence_reaches_the_geometric_limit():
    returns = discounted_returns(torch.ones(100_000, dtype=torch.float64), gamma=0.99)
    assert returns[0].item() == pytest.approx(1 / (1 - 0.99))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: discounted_returns([1], gamma=1.1), "gamma"),
        (lambda: discounted_returns(1.0, gamma=1), "no time axis"),
        (lambda: discounted_returns([1], gamma=1, truncated=[True]), "next_values is required"),
        (lambda: discounted_returns([1], gamma=1, terminated=[0.99]), "terminated must hold booleans"),
        (lambda: n_step_returns([1], [1], gamma=1, n=0), "n must be"),
        (lambda: n_step_returns([1], None, gamma=1, n=1), "next_values is required"),
        (lambda: lambda_returns([1], [1], gamma=1, lam=-1), "lam"),
        (lambda: lambda_returns([1, 2], [[1], [2]], gamma=1, lam=1), r"next_values .* got \(2, 1\)"),
    ],
)
def test_invalid_argument_is_named_in_the_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
