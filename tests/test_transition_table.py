import copy
import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

from rl_torch.envs.table import TabularEnv, TransitionTable

TOY_TEXT = [
    ("FrozenLake-v1", {}),
    ("CliffWalking-v1", {"is_slippery": True}),
    ("Taxi-v4", {"is_rainy": True}),
]


def create_coin_table():
    flip = [(0.25, 0, 1.0, False), (0.75, 1, 2.0, True)]
    return TransitionTable.from_outcomes([[flip], [flip]], start=[1, 0])


@pytest.mark.parametrize(("env_id", "kwargs"), TOY_TEXT)
def test_tabular_env_reproduces_the_original_trajectory(env_id, kwargs):
    original = gym.make(env_id, max_episode_steps=-1, **kwargs)
    tabular = TabularEnv(TransitionTable.of(original))
    assert tabular.P == original.unwrapped.P
    assert tabular.reset(seed=3)[0] == original.reset(seed=3)[0]
    for action in np.random.default_rng(0).integers(tabular.table.n_actions, size=500).tolist():
        *actual, actual_info = tabular.step(action)
        *expected, expected_info = original.step(action)
        assert actual == expected
        np.testing.assert_array_equal(actual_info.get("action_mask"), expected_info.get("action_mask"))
        if actual[2]:
            assert tabular.reset()[0] == original.reset()[0]
    assert tabular.np_random.random() == original.np_random.random()


@pytest.mark.parametrize("seed", range(5))
def test_cumulative_is_cumsum_within_each_pair_bit_for_bit(seed):
    rng = np.random.default_rng(seed)
    pairs = [rng.dirichlet(np.ones(count)) for count in rng.integers(1, 40, size=12)]
    P = [[[(p, 0, 0.0, False) for p in pair]] for pair in pairs]
    table = TransitionTable.from_outcomes(P, start=np.eye(12)[0])
    np.testing.assert_array_equal(table.cumulative, np.concatenate([np.cumsum(pair) for pair in pairs]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_states": 0}, "n_states must be a positive integer"),
        ({"first": [0, 4, 4]}, "state 1 has no outcomes"),
        ({"first": [1, 2, 4]}, "begin at 0"),
        ({"first": [0, 2, 5]}, r"probability must have shape \(5,\)"),
        ({"next_state": [0, 1, 0, 2]}, "state 1 has a next state outside 0..1"),
        ({"next_state": [-1, 1, 0, 1]}, "state 0 has a next state outside"),
        ({"next_state": [0.5, 1, 0, 1]}, "next_state must hold int64"),
        ({"probability": [0.5, 0.4, 0.5, 0.5]}, "do not sum to 1"),
        ({"probability": [1.5, -0.5, 0.5, 0.5]}, "negative"),
        ({"reward": [0, 0, np.nan, 0]}, "not finite"),
        ({"start": [0.5, 0.4]}, "start must hold probabilities"),
        ({"mask": [[1], [0]]}, "no action in state 1"),
        ({"mask": [[1], [2]]}, "neither 0 nor 1"),
    ],
)
def test_malformed_table_raises(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(create_coin_table(), **change)


@pytest.mark.parametrize("P", [[], [[[(1.0, 0, 0.0)]]], {1: {0: [(1.0, 0, 0.0, True)]}}])
def test_malformed_outcomes_raise(P):
    with pytest.raises(ValueError, match=r"P\[s\]\[a\] must list"):
        TransitionTable.from_outcomes(P, start=[1])


class WindyLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


@pytest.mark.parametrize(
    ("create_env", "message"),
    [
        (lambda: gym.make("CartPole-v1"), "CartPole-v1 has no transition table"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: gym.wrappers.ClipReward(gym.make("FrozenLake-v1"), 0, 0.5), "ClipReward"),
        (WindyLake, "WindyLake overrides step"),
        (lambda: gym.make_vec("FrozenLake-v1", 2), "single gymnasium.Env"),
    ],
)
def test_env_without_a_matching_table_raises(create_env, message):
    with pytest.raises(ValueError, match=message):
        TransitionTable.of(create_env())


def test_recorders_and_copies_keep_the_table():
    env = gym.wrappers.RecordEpisodeStatistics(TabularEnv(create_coin_table()))
    assert TransitionTable.of(copy.deepcopy(env)) is env.unwrapped.table
    assert pickle.loads(pickle.dumps(env.unwrapped)).P == env.unwrapped.P


@pytest.mark.parametrize("action", [-1, 1, 0.5])
def test_action_outside_the_space_raises(action):
    with pytest.raises(ValueError, match="action must be an integer"):
        TabularEnv(create_coin_table()).step(action)
