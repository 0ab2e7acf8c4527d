"""Optimizers against their formulas, on both engines."""

import copy
import warnings

import numpy as np
import pytest
import reference
import torch
from numpy.testing import assert_allclose
from reference import Model
from support import (
    create_episodes,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
    step_through,
)

import rl_torch as rl

GAMMA, LAM = 0.9, 0.7


def create_obgd_step(size):
    return lambda delta, z, g: delta * z / max(1, 2 * max(abs(delta), 1) * np.abs(z).sum())


def create_adaptive_step(size):
    nu = np.zeros(size)

    def move(delta, z, g):
        nu[:] = GAMMA * LAM * nu + (1 - GAMMA * LAM) * g**2
        return 4.6e-4 * np.clip(delta, -1, 1) * z / (np.sqrt(nu) + 0.1)

    return move


def create_intentional_step(size):
    nu, sigma, m, t = np.zeros(size), 0.0, 1.0, 0

    def move(delta, z, g):
        nonlocal nu, sigma, m, t
        t, nu = t + 1, 0.999 * nu + 0.001 * g**2
        d = np.sqrt(nu / (1 - 0.999**t)) + 1e-8
        sigma, m = GAMMA * LAM * sigma + (1 - GAMMA * LAM) * (g**2 / d).sum(), 0.9998 * m + 0.0002 * delta**2
        cap = 20 * np.sqrt(m / (1 - 0.9998**t))
        scale = max(np.sqrt(sigma / (1 - (GAMMA * LAM) ** t) * (z**2 / d).sum()), 1e-8)
        return 0.25 * np.clip(delta, -cap, cap) * z / d / scale

    return move


def sample_average(size):
    visits = np.zeros(size)

    def move(delta, z, g):
        visits[:] += g
        return delta * z / np.maximum(visits, 1) / g.sum()

    return move


def create_td(head, optimizer, engine="auto"):
    return rl.TDLambda(head, optimizer, gamma=GAMMA, lam=LAM, engine=engine)


OURS = [
    (rl.optim.ObGD, create_obgd_step, create_mlp_head),
    (rl.optim.ObGD, create_obgd_step, create_tile_head),
    (rl.optim.Adaptive, create_adaptive_step, create_mlp_head),
    (rl.optim.Intentional, create_intentional_step, create_mlp_head),
    (rl.optim.Intentional, create_intentional_step, create_tile_head),
    (rl.optim.SampleAverage, sample_average, create_tile_head),
]


@pytest.mark.parametrize(("cls", "formula", "make_head"), OURS)
def test_builtin_optimizers_follow_their_papers_across_a_reload(engine, cls, formula, make_head):
    head, steps = make_head(), [s for episode in create_episodes() for s in episode]
    expected = reference.td_lambda(
        Model(head), create_episodes(), None, GAMMA, LAM, move=formula(len(get_weights(head)))
    )
    step_through(first := create_td(head, cls(head.parameters()), engine), steps[:11])
    head = make_head()
    (second := create_td(head, cls(head.parameters()), engine)).load_state_dict(first.state_dict())
    step_through(second, steps[11:])
    assert second.engine == engine
    assert_allclose(get_weights(head), expected, rtol=1e-6, atol=1e-9)


def two_groups(head):
    first, *rest = head.parameters()
    return [{"params": [first], "lr": 0.003}, {"params": rest[:-1]}]  # and the last is left out


TORCHS = {
    "momentum": lambda head: torch.optim.SGD(head.parameters(), 0.01, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda head: torch.optim.SGD(
        two_groups(head), 0.01, momentum=0.5, nesterov=True, maximize=True
    ),
    "groups": lambda head: torch.optim.SGD(two_groups(head), 0.01),
    "adam": lambda head: torch.optim.Adam(two_groups(head), 0.01, betas=(0.8, 0.9), weight_decay=0.1),
    "adamw": lambda head: torch.optim.AdamW(head.parameters(), 0.01),
    "rmsprop": lambda head: torch.optim.RMSprop(head.parameters(), 0.001),
    "amsgrad": lambda head: torch.optim.Adam(head.parameters(), 0.01, amsgrad=True),
}


@pytest.mark.parametrize("name", TORCHS)
@pytest.mark.parametrize("engine", ["autograd", "auto"])
def test_torch_optimizers_and_schedulers_mean_what_they_mean_in_torch(engine, name):
    head, reference_head = create_mlp_head(), create_mlp_head()
    optimizer, reference_optimizer = TORCHS[name](head), TORCHS[name](reference_head)
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for optimizer in (optimizer, reference_optimizer)
    ]

    def move(delta, z, g):
        before, sizes = get_weights(reference_head), [p.numel() for p in reference_head.parameters()]
        for parameter, part in zip(
            reference_head.parameters(), torch.tensor(-delta * z).split(sizes), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        reference_optimizer.step()
        schedulers[1].step()
        return get_weights(reference_head) - before

    expected, method = (
        reference.td_lambda(Model(head), create_episodes(), None, GAMMA, LAM, move=move),
        create_td(head, optimizer, engine),
    )
    with warnings.catch_warnings(action="error"):
        for step in (s for episode in create_episodes() for s in episode):
            step_through(method, [step])
            schedulers[0].step()
    assert method.engine == (
        "autograd" if engine == "autograd" or name in ("rmsprop", "amsgrad") else "compiled"
    )
    assert_allclose(get_weights(head), expected, rtol=1e-6, atol=1e-9)
    assert all(parameter.grad is None for parameter in head.parameters())


def test_adam_with_replacing_traces_on_tiles_agrees_across_engines():
    heads = {engine: create_tile_head(3, hash_size=9) for engine in ("autograd", "compiled")}
    for engine, head in heads.items():
        optimizer = torch.optim.Adam(head.parameters(), 0.01)
        step_through(
            rl.TDLambda(head, optimizer, gamma=GAMMA, lam=LAM, trace="replacing", engine=engine),
            create_episodes(),
            True,
        )
    assert_allclose(*map(get_weights, heads.values()), atol=1e-10)


def test_a_constant_step_size_gives_the_recency_weighted_average(engine):
    head, alpha, rewards = create_table_head(1, fill=2.0), 0.3, np.random.default_rng(0).normal(size=20)
    method = rl.GradientMC(head, create_sgd(head, alpha), gamma=1, engine=engine)
    for reward in rewards:
        method.step(0, reward, 0, True)
    expected = (1 - alpha) ** 20 * 2 + alpha * (1 - alpha) ** np.arange(19, -1, -1) @ rewards  # equation 2.6
    assert get_weights(head) == pytest.approx([expected])


def test_statistics_follow_the_streaming_recipe(engine):
    head, data = create_mlp_head(normalize=True, scale_rewards=True), create_episodes()
    plain = Model(create_mlp_head())
    seen, returns = [], []

    def scale_observation(obs):
        return (
            (obs - np.mean(seen, 0)) / np.sqrt(np.var(seen, 0, ddof=1) + 1e-8) if len(seen) > 1 else 0 * obs
        )

    for episode in data:
        seen.append(episode[0].obs)
        running = 0.0
        for s in episode:
            seen += [] if s.terminated else [s.next_obs]
            returns.append(running := GAMMA * running + s.reward)
            unit = np.sqrt(np.var(returns, ddof=1) + 1e-8) if len(returns) > 1 else 1
            step = s._replace(
                obs=scale_observation(s.obs), next_obs=scale_observation(s.next_obs), reward=s.reward / unit
            )
            reference.td_lambda(plain, [[step]], 0.01, GAMMA, 0)
    step_through(rl.TDLambda(head, create_sgd(head, 0.01), gamma=GAMMA, lam=0, engine=engine), data)
    assert_allclose(get_weights(head), plain.w, rtol=1e-7, atol=1e-10)
    before, obs = copy.deepcopy(head.state_dict()), np.array([0.3, 0.6])
    assert head(torch.tensor(obs)[None]).item() == pytest.approx(
        unit * plain.values(scale_observation(obs))[0]
    )
    assert all(torch.equal(before[name], tensor) for name, tensor in head.state_dict().items())


def test_an_optimizer_steps_only_on_our_gradient():
    head, other = create_mlp_head(), torch.nn.Parameter(torch.ones(1))
    other.grad = torch.ones(1)
    step_through(create_td(head, torch.optim.RMSprop([*head.parameters(), other])), create_episodes())
    assert (other.item(), other.grad.item()) == (1, 1)


def test_builtin_optimizers_reject_a_plain_step():
    with pytest.raises(ValueError, match="Give it to a method"):
        rl.optim.ObGD(create_mlp_head().parameters()).step()
