"""Each method against an independent reference, and the methods that must equal one another."""

import copy
import io

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import Model
from support import (
    create_episodes,
    create_fourier_head,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
    step_through,
)

import rl_torch as rl

ALPHA, GAMMA, LAM = 0.02, 0.9, 0.7
BOOTSTRAPS = [None, "sarsa", "expected", "max"]
CASES = [(bootstrap, False) for bootstrap in BOOTSTRAPS] + [(bootstrap, True) for bootstrap in BOOTSTRAPS[:3]]


def create_initial_head(make_head, bootstrap):
    head = make_head(3 if bootstrap else None)
    if isinstance(head, rl.LinearValue):  # distinct values, so that some actions are not greedy
        torch.nn.init.normal_(head.weight, std=0.1, generator=torch.Generator().manual_seed(0))
    return head


def learn_weights(cls, make_head, experience, engine, bootstrap=None, lr=ALPHA, gamma=GAMMA, **settings):
    head = create_initial_head(make_head, bootstrap)
    method = cls(
        head, create_sgd(head, lr), gamma=gamma, bootstrap=bootstrap or "sarsa", engine=engine, **settings
    )
    step_through(method, experience, control=bool(bootstrap))
    assert method.engine == engine
    return get_weights(head)


def create_model(make_head, bootstrap):
    return Model(create_initial_head(make_head, bootstrap), bootstrap)


def assert_same(actual, expected):
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("head", [create_mlp_head, create_tile_head])
@pytest.mark.parametrize(("bootstrap", "off_policy"), CASES)
class TestAgainstTheBook:
    def test_td_lambda(self, engine, head, bootstrap, off_policy):
        data = create_episodes((7, 1, 40, 5), off_policy=off_policy)
        expected = reference.td_lambda(create_model(head, bootstrap), data, ALPHA, GAMMA, LAM)
        assert_same(learn_weights(rl.TDLambda, head, data, engine, bootstrap, lam=LAM), expected)

    def test_n_step(self, engine, head, bootstrap, off_policy):
        data = create_episodes(off_policy=off_policy)
        expected = reference.n_step(create_model(head, bootstrap), data, ALPHA, GAMMA, 3)
        assert_same(learn_weights(rl.NStepTD, head, data, engine, bootstrap, n=3), expected)


@pytest.mark.parametrize("bootstrap", [None, "sarsa"])
class TestForwardViews:
    def test_monte_carlo(self, engine, bootstrap):
        expected = reference.offline_lambda_return(
            create_model(create_mlp_head, bootstrap), create_episodes(), ALPHA, GAMMA, 1.0
        )
        assert_same(
            learn_weights(rl.GradientMC, create_mlp_head, create_episodes(), engine, bootstrap), expected
        )

    def test_lambda_return(self, engine, bootstrap):
        expected = reference.offline_lambda_return(
            create_model(create_mlp_head, bootstrap), create_episodes(), ALPHA, GAMMA, LAM
        )
        assert_same(
            learn_weights(rl.LambdaReturn, create_mlp_head, create_episodes(), engine, bootstrap, lam=LAM),
            expected,
        )

    def test_truncated_lambda_return(self, engine, bootstrap):
        expected = reference.truncated_lambda_return(
            create_model(create_mlp_head, bootstrap), create_episodes(), ALPHA, GAMMA, LAM, 4
        )
        assert_same(
            learn_weights(
                rl.TruncatedLambdaReturn, create_mlp_head, create_episodes(), engine, bootstrap, lam=LAM, n=4
            ),
            expected,
        )

    @pytest.mark.parametrize("head", [create_tile_head, create_fourier_head])
    def test_true_online_is_the_online_lambda_return_algorithm(self, engine, bootstrap, head):
        data = create_episodes((6, 1, 5))
        expected = reference.online_lambda_return(create_model(head, bootstrap), data, 0.1, GAMMA, LAM)
        assert_same(
            learn_weights(rl.TrueOnlineTDLambda, head, data, engine, bootstrap, lr=0.1, lam=LAM), expected
        )

    def test_lambda_zero_is_one_step(self, engine, bootstrap):
        one_step = learn_weights(rl.NStepTD, create_mlp_head, create_episodes(), engine, bootstrap, n=1)
        assert_same(
            learn_weights(rl.TDLambda, create_mlp_head, create_episodes(), engine, bootstrap, lam=0), one_step
        )

    def test_n_beyond_the_episode_is_monte_carlo(self, engine, bootstrap):
        data = create_episodes((7, 3, 20))[
            ::2
        ]  # the terminated ones: a bootstrap would be taken at other weights
        monte_carlo = learn_weights(rl.GradientMC, create_mlp_head, data, engine, bootstrap)
        assert_same(learn_weights(rl.NStepTD, create_mlp_head, data, engine, bootstrap, n=10**9), monte_carlo)
        assert_same(
            learn_weights(rl.LambdaReturn, create_mlp_head, data, engine, bootstrap, lam=1), monte_carlo
        )


@pytest.mark.parametrize(("bootstrap", "off_policy"), CASES)
def test_backward_and_forward_views_agree_at_frozen_weights(engine, bootstrap, off_policy):
    data, lr, before = (
        create_episodes(off_policy=off_policy),
        1e-9,
        get_weights(create_initial_head(create_mlp_head, bootstrap)),
    )

    def summed_updates(cls, **settings):
        return (learn_weights(cls, create_mlp_head, data, engine, bootstrap, lr=lr, **settings) - before) / lr

    assert_allclose(summed_updates(rl.TDLambda, lam=LAM), summed_updates(rl.LambdaReturn, lam=LAM), atol=1e-4)
    if not off_policy and bootstrap in (None, "sarsa"):
        assert_allclose(summed_updates(rl.TDLambda, lam=1), summed_updates(rl.GradientMC), atol=1e-4)


@pytest.mark.parametrize(("bootstrap", "off_policy"), CASES)
def test_monte_carlo_cuts_and_weighs_as_n_step_does(engine, bootstrap, off_policy):
    data, lr = create_episodes(off_policy=off_policy), 1e-7
    n_step = learn_weights(rl.NStepTD, create_mlp_head, data, engine, bootstrap, lr=lr, n=100)
    assert_allclose(
        learn_weights(rl.GradientMC, create_mlp_head, data, engine, bootstrap, lr=lr),
        n_step,
        atol=1e-9,
        rtol=0,
    )


@pytest.mark.parametrize("bootstrap", BOOTSTRAPS)
def test_replacing_traces(engine, bootstrap):
    expected = reference.td_lambda(
        create_model(create_tile_head, bootstrap), create_episodes(), ALPHA, GAMMA, LAM, replacing=True
    )
    assert_same(
        learn_weights(
            rl.TDLambda, create_tile_head, create_episodes(), engine, bootstrap, lam=LAM, trace="replacing"
        ),
        expected,
    )


@pytest.mark.parametrize("bootstrap", [None, "sarsa", "max"])
def test_average_reward(engine, bootstrap):
    data = create_episodes(terminating=False)
    expected = reference.td_lambda(create_model(create_tile_head, bootstrap), data, ALPHA, 1.0, LAM, beta=0.1)
    assert_same(
        learn_weights(
            rl.DifferentialTDLambda, create_tile_head, data, engine, bootstrap, gamma=1, lam=LAM, beta=0.1
        ),
        expected,
    )
    expected = reference.n_step(create_model(create_tile_head, bootstrap), data, ALPHA, 1.0, 3, beta=0.1)
    assert_same(
        learn_weights(
            rl.DifferentialNStepTD, create_tile_head, data, engine, bootstrap, gamma=1, n=3, beta=0.1
        ),
        expected,
    )


@pytest.mark.parametrize("bootstrap", [None, "expected"])
def test_emphatic(engine, bootstrap):
    data = create_episodes(off_policy=True)
    expected = reference.td_lambda(
        create_model(create_tile_head, bootstrap), data, ALPHA, GAMMA, LAM, emphatic=True
    )
    assert_same(
        learn_weights(rl.EmphaticTDLambda, create_tile_head, data, engine, bootstrap, lam=LAM), expected
    )


@pytest.mark.parametrize("head", [create_mlp_head, create_tile_head])
@pytest.mark.parametrize(("bootstrap", "off_policy"), CASES[2:])
def test_tdrc(engine, head, bootstrap, off_policy):
    data, helper = create_episodes(off_policy=off_policy), Model(head(3 if bootstrap else None), bootstrap)
    expected = reference.tdrc(create_model(head, bootstrap), helper, data, ALPHA, ALPHA / 10, GAMMA, LAM, 0.5)
    assert_same(learn_weights(rl.TDRC, head, data, engine, bootstrap, lam=LAM, beta=0.5), expected)


def test_tdc_is_the_books():
    data, m, alpha, beta = create_episodes(off_policy=True), create_model(create_tile_head, None), ALPHA, 0.05
    v = 0 * m.w
    for s in (s for episode in data for s in episode):  # section 11.7
        x, next_x, delta = m.gradient(s), m.next_gradient(s), s.reward + GAMMA * m.next_value(s) - m.q(s)
        m.w, v = (
            m.w + alpha * s.ratio * (delta * x - GAMMA * next_x * (x @ v)),
            v + beta * s.ratio * (delta - v @ x) * x,
        )
    assert_same(learn_weights(rl.TDC, create_tile_head, data, "autograd", lam=0, error_lr=beta), m.w)


@pytest.mark.parametrize(
    ("bootstrap", "off_policy"), [(None, False), (None, True), ("sarsa", False), ("expected", True)]
)
def test_lstd_solves_its_equations(engine, bootstrap, off_policy):
    data, head = (
        create_episodes(off_policy=off_policy),
        create_tile_head(3 if bootstrap else None, hash_size=11),
    )
    expected = reference.lstd(Model(head, bootstrap), data, GAMMA, LAM, 0.5)
    method = rl.LSTD(head, gamma=GAMMA, lam=LAM, epsilon=0.5, bootstrap=bootstrap or "sarsa", engine=engine)
    step_through(method, data, control=bool(bootstrap))
    assert_same(get_weights(head), expected)


@pytest.mark.parametrize("head", [create_tile_head, create_fourier_head])
@pytest.mark.parametrize("bootstrap", [None, "sarsa"])
class TestSwiftTD:
    @pytest.mark.parametrize("lam", [LAM, 1e-9, 0])
    def test_against_the_paper(self, engine, head, bootstrap, lam):
        settings = {"lam": lam, "meta_lr": 0.01, "max_step": 0.08, "step_decay": 0.9}
        expected = reference.swift_td(
            create_model(head, bootstrap), create_episodes(), ALPHA, GAMMA, *settings.values()
        )
        assert_same(
            learn_weights(rl.SwiftTD, head, create_episodes(), engine, bootstrap, **settings), expected
        )

    def test_with_fixed_step_sizes_it_is_true_online(self, engine, head, bootstrap):
        expected = learn_weights(rl.TrueOnlineTDLambda, head, create_episodes(), engine, bootstrap, lam=LAM)
        assert_same(
            learn_weights(
                rl.SwiftTD, head, create_episodes(), engine, bootstrap, lam=LAM, meta_lr=0, max_step=1e3
            ),
            expected,
        )


@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1), st.sampled_from([None, 5, 40]))
def test_deferred_sparse_updates_equal_eager_ones(seed, gamma, lam, hash_size):
    def head(n_actions):
        return create_tile_head(n_actions, hash_size=hash_size)

    data = create_episodes((60, 30), seed=seed)
    actual = (
        learn_weights(rl.TDLambda, head, data, e, "sarsa", 0.002, gamma, lam=lam)
        for e in ("compiled", "autograd")
    )
    assert_same(*actual)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (rl.TDLambda, {"lam": LAM}),
        (rl.TDLambda, {"lam": LAM, "trace": "replacing"}),
        (rl.TrueOnlineTDLambda, {"lam": LAM}),
    ],
)
def test_a_large_table_on_autograd_learns_as_a_small_one_does(cls, settings):
    """The same five states, at the start of a table that is large enough for sparse updates."""
    steps = [
        s._replace(obs=int(5 * s.obs[0]), next_obs=int(5 * s.next_obs[0])) for s in create_episodes((99,))[0]
    ]
    methods = [
        cls(
            head := create_table_head(size, 3),
            create_sgd(head, ALPHA),
            gamma=GAMMA,
            engine="autograd",
            **settings,
        )
        for size in (5, 10_000)
    ]
    for method in methods:
        step_through(method, steps, control=True)
    small, large = (method.head.weight.detach().numpy() for method in methods)
    assert [type(method.ops).__name__ for method in methods] == ["TorchOps", "SparseTorchOps"]
    assert small.all() and not large[:, 5:].any()
    assert_same(large[:, :5], small)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-3, 3)), min_size=1, max_size=40))
def test_first_visit_monte_carlo_averages_first_returns(visits):
    states, rewards = zip(*visits, strict=True)
    for engine in ("autograd", "compiled"):
        head = create_table_head(5)
        method = rl.GradientMC(head, create_sgd(head, 1.0), gamma=1, first_visit=True, engine=engine)
        for t, (state, reward) in enumerate(visits):
            method.step(state, reward, 0, t == len(visits) - 1)
        assert_same(
            get_weights(head), [sum(rewards[states.index(s) :]) if s in states else 0 for s in range(5)]
        )


RELOADED = [
    (rl.TDLambda, create_tile_head, {"lam": LAM}),
    (rl.NStepTD, create_mlp_head, {"n": 3}),
    (rl.GradientMC, create_mlp_head, {}),
    (rl.TrueOnlineTDLambda, create_tile_head, {"lam": LAM}),
    (rl.SwiftTD, create_tile_head, {}),
    (rl.TDRC, create_mlp_head, {"lam": LAM}),
    (rl.EmphaticTDLambda, create_tile_head, {"lam": LAM}),
]


@pytest.mark.parametrize(("cls", "make_head", "settings"), RELOADED)
@pytest.mark.parametrize("route", ["state_dict", "deepcopy"])
def test_reloading_in_mid_episode_changes_no_bit(engine, cls, make_head, settings, route):
    def create_fresh():
        head = make_head(3)
        return cls(head, create_sgd(head, ALPHA), gamma=GAMMA, bootstrap="max", engine=engine, **settings)

    steps = [s for episode in create_episodes((13, 17)) for s in episode]
    step_through(straight := create_fresh(), steps, control=True)
    method = create_fresh()
    for first in (0, 10, 20):
        step_through(method, steps[first : first + 10], control=True)
        if route == "deepcopy":
            method = copy.deepcopy(method)
        else:
            torch.save(method.state_dict(), file := io.BytesIO())
            (method := create_fresh()).load_state_dict(
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            )
    assert np.array_equal(get_weights(method.head), get_weights(straight.head))


def test_step_returns_the_mean_error_or_none(engine):
    head = create_table_head(3)
    method = rl.NStepTD(head, create_sgd(head), gamma=1, n=2, engine=engine)
    errors = [method.step(0, 1, 1, False), method.step(1, 2, 2, False), method.step(2, 4, 0, True)]
    assert errors == [None, 1 + 2, (2 + 4 + 4) / 2]


def test_reset_abandons_the_episode(engine):
    head = create_table_head(3)
    for method in (
        rl.TDLambda(head, create_sgd(head), gamma=1, lam=1, engine=engine),
        rl.NStepTD(head, create_sgd(head), gamma=1, n=5, engine=engine),
    ):
        method.step(0, 0, 1, False)
        method.reset()
        assert not method.traces["weight"].any()
        method.step(2, 1, 0, True)
        assert get_weights(head)[0] == 0


def test_masks_restrict_the_maximum_and_what_counts_as_greedy(engine):
    head = create_table_head(2, 2)
    head.weight.data[:] = torch.tensor([[0.0, 1.0], [0.0, 5.0]])  # q(1, ·) = 1, 5
    method = rl.TDLambda(head, create_sgd(head, 0), gamma=1, lam=1, bootstrap="max", engine=engine)
    assert method.step(0, 0, 1, False, action=0, next_mask=[1, 0]) == 1
    method.step(1, 0, 0, False, action=0)  # the best of those allowed, so the trace goes on
    assert method.traces["weight"][0].tolist() == [1, 1]
