"""A discount that depends on the step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl

REWARDS, DISCOUNTS, VALUES = [1.0, 2.0, 4.0, 8.0], [0.5, 1.0, 0.25, 0.75], [3.0, 5.0, 7.0, 11.0, 13.0]
GAMMA, LAM = 0.9, 0.8


def compute_lambda_returns(lam):
    """Sutton and Barto, equation 12.18."""
    returns = [VALUES[4]]
    for k in (3, 2, 1, 0):
        returns.insert(0, REWARDS[k] + GAMMA * DISCOUNTS[k] * ((1 - lam) * VALUES[k + 1] + lam * returns[0]))
    return returns


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        *((cls, {"lam": LAM}) for cls in (rl.TDLambda, rl.TrueOnlineTDLambda, rl.LambdaReturn)),
        (rl.GradientMC, {}),
        (rl.NStepTD, {"n": 4}),
    ],
)
def test_each_state_of_a_chain_moves_to_its_return(engine, cls, settings):
    head = create_table_head(5)
    head.weight.data[0] = head.weight.new_tensor(VALUES)
    method = cls(head, create_sgd(head, 1.0), gamma=GAMMA, engine=engine, **settings)
    for k in range(4):
        method.step(k, REWARDS[k], k + 1, False, k == 3, discount=DISCOUNTS[k])
    assert_allclose(get_weights(head), compute_lambda_returns(settings.get("lam", 1.0)))


@pytest.mark.parametrize("cls", [rl.EmphaticTDLambda, rl.TDRC, rl.LSTD, rl.SwiftTD, rl.DifferentialTDLambda])
def test_a_constant_discount_equals_that_gamma(cls):
    def learn_weights(gamma, discount):
        parts = [head := create_table_head(3)] + [create_sgd(head)] * (cls is not rl.LSTD)
        method = cls(*parts, gamma=gamma, lam=LAM, engine="autograd")
        for k in range(12):
            method.step(k % 3, REWARDS[k % 4], (k + 1) % 3, False, k == 5, discount=discount)
        return get_weights(head)

    assert_allclose(learn_weights(1.0, 0.5), learn_weights(0.5, 1.0))


@pytest.mark.parametrize("discount", [-0.1, 1.5, np.nan, "1"])
def test_an_invalid_discount_is_named(discount):
    method = rl.TDLambda(head := create_table_head(2), create_sgd(head), gamma=1, lam=0, engine="autograd")
    with pytest.raises((ValueError, TypeError), match="discount"):
        method.step(0, 1.0, 1, False, discount=discount)
