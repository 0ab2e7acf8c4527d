"""Bad input gets an error that names the cause, and changes nothing."""

import numpy as np
import pytest
import torch
from support import (
    create_fourier_head,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
)

import rl_torch as rl

OBS, NAN = np.array([0.2, 0.7]), float("nan")
GOOD = {"obs": OBS, "reward": 1.0, "next_obs": OBS, "terminated": False, "action": 0, "next_action": 1}
KINDS = [(rl.TDLambda, {"lam": 0.5}), (rl.NStepTD, {"n": 2})]


@pytest.mark.parametrize(("cls", "settings"), KINDS)
@pytest.mark.parametrize("make_head", [create_mlp_head, create_tile_head])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": NAN}, "reward must be a finite number"),
        ({"reward": "1"}, "reward"),
        ({"reward": np.ones(2)}, "reward"),
        ({"obs": np.array([NAN, 0])}, "obs must be finite"),
        ({"next_obs": np.array([0, np.inf])}, "next_obs must be finite"),
        ({"obs": np.zeros(3), "next_obs": np.zeros(3)}, r"shape \(3,\)"),
        ({"next_obs": np.zeros(1)}, r"next_obs has shape \(1,\)"),
        ({"next_obs": None}, "made of numbers"),
        ({"obs": np.zeros((2, 2)), "next_obs": np.zeros((2, 2))}, r"shape \(2, 2\)"),
        ({"action": 3}, "action must be an integer from 0 to 2"),
        ({"action": -1}, "action must be"),
        ({"action": 0.5}, "action must be"),
        ({"action": None}, "needs action="),
        ({"next_action": 10**12}, "next_action must be"),
        ({"next_action": None, "truncated": True}, "SARSA needs next_action"),
        ({"ratio": -1}, "ratio must be at least 0"),
    ],
)
def test_a_bad_step_leaves_no_mark(engine, cls, settings, make_head, change, message):
    disturbed, calm = (
        cls(head := make_head(3), create_sgd(head, 0.01), gamma=0.9, engine=engine, **settings) for _ in "ab"
    )
    for method in (disturbed, calm):
        method.step(**GOOD)
        if method is disturbed:
            with pytest.raises(ValueError, match=message):
                method.step(**GOOD | change)
        method.step(**GOOD | {"terminated": True})
    assert np.array_equal(get_weights(disturbed.head), get_weights(calm.head))


@pytest.mark.parametrize("state", [3, -1, 2**40, 1.5])
@pytest.mark.parametrize("embedding", [False, True])
def test_a_state_outside_the_table_is_rejected_before_it_is_queued(engine, state, embedding):
    head = torch.nn.Embedding(3, 1).double() if embedding else create_table_head(3)
    method, before = rl.GradientMC(head, create_sgd(head), gamma=1, engine=engine), get_weights(head)
    method.step(0, 1, 1, False)
    with pytest.raises(ValueError, match=r"cannot take this observation|an integer from 0 to 2"):
        method.step(state, 1, 0, True)
    assert np.array_equal(get_weights(head), before)
    assert method.step(1, 1, 0, True) is not None


def test_observations_and_numbers_come_in_any_usual_type(engine):
    def get_learned_state(obs, reward, flag, action):
        method = rl.TDLambda(head := create_tile_head(3), create_sgd(head), gamma=1, lam=0, engine=engine)
        method.step(obs, reward, obs, flag, flag, action=action, next_action=action)
        return get_weights(head).tolist()

    expected = get_learned_state(OBS, 1.0, False, 1)
    assert (
        get_learned_state(OBS.tolist(), 1, 0, np.int8(1))
        == get_learned_state(tuple(OBS), np.float32(1), np.False_, np.array(1))
        == expected
    )
    assert (
        get_learned_state(
            torch.tensor(OBS, requires_grad=True), torch.tensor(1.0), torch.tensor(False), torch.tensor(1)
        )
        == expected
    )


def create_method(cls, head, optimizer=create_sgd, **settings):
    return cls(head, optimizer(head), **{"gamma": 1, "engine": "autograd"} | settings)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: create_method(rl.TDLambda, create_tile_head(), lam=1.5),
            "lam must be between 0 and 1, got 1.5",
        ),
        (lambda: create_method(rl.TDLambda, create_tile_head(), lam=0, gamma=NAN), "gamma"),
        (lambda: setattr(create_method(rl.TDLambda, create_tile_head(), lam=0), "lam", -1), "lam"),
        (lambda: create_method(rl.NStepTD, create_tile_head(), n=0), "n must be"),
        (lambda: create_method(rl.GradientMC, create_tile_head(), bootstrap="q"), "bootstrap must be one of"),
        (lambda: create_method(rl.GradientMC, create_tile_head(), engine="fast"), "engine must be one of"),
        (
            lambda: create_method(
                rl.GradientMC, create_tile_head(), lambda head: create_sgd(create_tile_head())
            ),
            "none of the head's parameters",
        ),
        (
            lambda: create_method(rl.TDLambda, create_fourier_head(), lam=0, trace="replacing"),
            "binary features",
        ),
        (
            lambda: create_method(rl.GradientMC, create_tile_head(), first_visit=True).step(
                OBS, 0, OBS, False
            ),
            "continuous",
        ),
        (lambda: create_method(rl.TrueOnlineTDLambda, create_mlp_head(), lam=0), "linear head"),
        (
            lambda: create_method(
                rl.TrueOnlineTDLambda, create_tile_head(), lambda h: torch.optim.Adam(h.parameters()), lam=0
            ),
            "plain SGD",
        ),
        (
            lambda: create_method(rl.TDRC, create_mlp_head(), lambda h: rl.optim.ObGD(h.parameters()), lam=0),
            "undefined",
        ),
        (
            lambda: create_method(
                rl.GradientMC, create_mlp_head(), lambda h: rl.optim.SampleAverage(h.parameters())
            ),
            "binary features",
        ),
        (
            lambda: create_method(rl.DifferentialTDLambda, create_tile_head(), lam=0).step(OBS, 0, OBS, True),
            "continuing tasks",
        ),
        (lambda: create_method(rl.GradientMC, create_tile_head()).step(**GOOD), "gives state values"),
        (
            lambda: create_method(rl.GradientMC, create_tile_head(3), bootstrap="expected").step(**GOOD),
            "needs next_probs",
        ),
        (
            lambda: create_method(rl.GradientMC, create_tile_head(3), bootstrap="expected").step(
                **GOOD, next_probs=[1, 1, 1]
            ),
            "sum to 1",
        ),
        (
            lambda: create_method(rl.GradientMC, create_tile_head(3), bootstrap="max").step(
                **GOOD, next_mask=[0, 0, 0]
            ),
            "allows no action",
        ),
        (
            lambda: create_method(
                rl.GradientMC,
                create_tile_head(),
                lambda h: torch.optim.Rprop(h.parameters()),
                engine="compiled",
            ),
            "Rprop",
        ),
        (
            lambda: create_method(rl.GradientMC, create_tile_head()).load_state_dict(
                create_method(rl.GradientMC, create_tile_head(3)).state_dict()
            ),
            "shapes",
        ),
        (
            lambda: create_method(rl.GradientMC, create_tile_head()).load_state_dict(
                create_method(rl.NStepTD, create_tile_head(), n=1).state_dict()
            ),
            "NStepTD",
        ),
    ],
)
def test_what_is_undefined_raises(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
