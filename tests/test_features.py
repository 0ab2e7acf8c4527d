import itertools
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import rl_torch as rl

UNIT_INTERVAL = st.floats(0, 1)


def test_exponents_list_the_terms():
    terms = [(0, 0), (1, 0), (0, 1), (1, 1), (1, 2), (2, 1), (2, 2)]
    assert rl.Polynomial(2, exponents=terms)(torch.tensor([2.0, 3.0])).tolist() == [1, 2, 3, 6, 18, 12, 36]


@given(st.integers(1, 4), st.integers(0, 4))
def test_order_and_degree_give_the_documented_terms(n, k):
    all_terms = set(itertools.product(range(k + 1), repeat=n))
    for features, terms in (
        (rl.Polynomial(n, order=k), all_terms),
        (rl.Polynomial(n, degree=k), {term for term in all_terms if sum(term) <= k}),
    ):
        assert sorted(map(tuple, features.exponents.tolist())) == sorted(terms)


@pytest.mark.parametrize("bounds", [([0], [1]), ([0.0], [1.0]), (0, 1)])
def test_inputs_outside_the_tiles_are_clipped(bounds):
    tiles = rl.TileCoding(*bounds, tilings=1, tiles=4)
    assert tiles.active(torch.tensor([[-0.1], [0.25], [1], [1.1]])).ravel().tolist() == [0, 1, 3, 3]


@given(UNIT_INTERVAL, UNIT_INTERVAL, UNIT_INTERVAL, UNIT_INTERVAL)
def test_tiles_use_asymmetric_offsets(x1, y1, x2, y2):
    first, second = rl.TileCoding([0, 0], [1, 1], 8, 4).active(
        torch.tensor([[x1, y1], [x2, y2]], dtype=torch.float64)
    )

    def get_cell_index(value, offset):
        return math.floor(min(4 * value, np.nextafter(4, 0)) + offset % 8 / 8)

    assert (first == second).tolist() == [
        (get_cell_index(x1, k), get_cell_index(y1, 3 * k))
        == (get_cell_index(x2, k), get_cell_index(y2, 3 * k))
        for k in range(8)
    ]
    assert len(set(first.tolist())) == 8


def test_hashed_tiles_are_uniform_and_collisions_are_summed():
    obs = torch.rand(2000, 6, generator=torch.Generator().manual_seed(0))
    assert rl.TileCoding([0] * 6, [1] * 6, hash_size=4)(obs).sum(1).eq(8).all()
    counts = rl.TileCoding([0] * 6, [1] * 6, hash_size=64)(obs).sum(0)
    assert counts.min() > 0.7 * counts.mean()


def test_per_dimension_feature_count_is_a_sum():
    tiles = rl.TileCoding([0] * 10, [1] * 10, tilings=4, tiles=5, per_dimension=True)
    indices = tiles.active(torch.tensor([[0.1] * 10, [0.9] + [0.1] * 9]))
    assert (tiles.n_features, (indices[0] != indices[1]).sum()) == (10 * 4 * 6, 4)


@given(st.integers(1, 300), st.data())
def test_state_aggregation_is_integer_division(n, data):
    groups, states = data.draw(st.integers(1, n)), torch.arange(n)
    assert rl.StateAggregation(n, groups).active(states).ravel().equal(states * groups // n)


def test_one_hot_indexes_joint_states_from_start():
    blackjack = rl.OneHot.for_space(gym.make("Blackjack-v1").observation_space)
    every_state = torch.tensor(list(itertools.product(range(32), range(11), range(2))))
    assert sorted(blackjack.active(every_state).ravel().tolist()) == list(range(704))
    assert rl.OneHot.for_space(gym.spaces.Discrete(3, start=-1))(torch.tensor([-1, 1])).tolist() == [
        [1, 0, 0],
        [0, 0, 1],
    ]
    assert rl.OneHot(3)(torch.tensor(1)).shape == (3,)
    assert rl.OneHot(3)(torch.zeros(4, 5, dtype=torch.int64)).shape == (4, 5, 3)


def test_fourier_and_rbf_follow_their_formulas():
    obs = torch.tensor([[1.5, 0.25]], dtype=torch.float64)  # at (0.75, 0.25) of the box
    fourier = rl.Fourier([0, 0], [2, 1], 2).double()(obs)[0]
    assert fourier.tolist() == approx(
        [math.cos(math.pi * (0.75 * a + 0.25 * b)) for b in range(3) for a in range(3)]
    )
    rbf = rl.RBF([0, 0], [2, 1], centers=3, sigma=0.8).double()(obs)[0]
    assert rbf.tolist() == approx(
        [math.exp(-((1.5 - a) ** 2 + (0.5 - b) ** 2) / 1.28) for b in range(3) for a in range(3)]
    )


FEATURES = [
    rl.Raw(2),
    rl.Polynomial(2, degree=2),
    rl.TileCoding([0, 0], [1, 1], hash_size=5),
    rl.Concatenate(rl.TileCoding([0], [1]), rl.TileCoding([0, 0], [1, 1]), inputs=[[1], [0, 1]]),
    rl.Concatenate(rl.Fourier([0, 0], [1, 1], 1), rl.RBF([0, 0], [1, 1]), rl.TileCoding([0, 0], [1, 1])),
]


@pytest.mark.parametrize("features", FEATURES)
def test_gradient_of_a_linear_head_is_its_feature_vector(features):
    head, obs = (
        pickle.loads(pickle.dumps(rl.LinearValue(features, 3))),
        torch.tensor([[0.2, 0.7], [0.9, 0.1]]),
    )
    values = head(obs)
    values[0, 1].backward()
    assert values.shape == (2, 3) and not values.any()
    assert head.weight.grad[1].equal(features(obs)[0]) and not head.weight.grad[[0, 2]].any()


def test_overridden_forward_of_features_is_called():
    class Doubled(rl.OneHot):
        def forward(self, obs):
            return 2 * super().forward(obs)

    assert rl.LinearValue(Doubled(3), initial_weight=1)(torch.tensor([1])).item() == 2


def test_sparse_initialisation_keeps_a_tenth_and_at_least_one():
    first, second, _ = (
        m for m in rl.MLPValue(4, (50, 20), sparsity=0.9).modules() if isinstance(m, torch.nn.Linear)
    )
    assert (first.weight != 0).sum(1).eq(1).all() and (second.weight != 0).sum(1).eq(5).all()
    assert not first.bias.any()


def test_minatar_network_has_the_published_parameter_count():
    head = rl.ConvValue((10, 10, 4), n_actions=3, layer_norm=True)
    assert sum(p.numel() for p in head.parameters()) == 16 * 37 + 128 * 1025 + 3 * 129
    assert head(torch.zeros(5, 10, 10, 4, dtype=torch.bool)).shape == (5, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.TileCoding.for_space(gym.make("CartPole-v1").observation_space), "dimensions 1 and 3"),
        (lambda: rl.Fourier.for_space(gym.spaces.Box(-3e38, 3e38, (1,))), "dimension 0 is unbounded"),
        (lambda: rl.TileCoding([0] * 12, [1] * 12), f"{8 * 9**12:,}"),
        (lambda: rl.Polynomial(20, order=3), f"{4**20:,}"),
        (lambda: rl.Polynomial(100, degree=50), "Too many terms"),
        (lambda: rl.Polynomial(2, order=1, degree=1), "exactly one"),
        (lambda: rl.Polynomial(2, exponents=[(1, -1)]), "exponents"),
        (lambda: rl.TileCoding([1], [0]), "low < high"),
        (lambda: rl.TileCoding([0], [1], tilings=0), "tilings"),
        (lambda: rl.OneHot(3)(torch.tensor([3])), "from 0 to 2, got 3"),
        (lambda: rl.OneHot.for_space(gym.spaces.Box(0, 1)), "discrete"),
        (lambda: rl.MLPValue(4, (60_000, 60_000)), "Too many weights"),
        (lambda: rl.MLPValue(4, (10**7,)), "hidden must be at most"),
        (lambda: rl.LinearValue(4)(torch.zeros(1, 3)), "4 numbers"),
    ],
)
def test_invalid_argument_raises_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
