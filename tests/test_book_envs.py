import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl_torch.envs.book import AccessControl, Baird, RandomWalk
from rl_torch.envs.table import TransitionTable

TABULAR_ENVS = ["RandomWalk5", "RandomWalk19", "RandomWalk1000", "AccessControl", "Baird"]


def create_env(name, **kwargs):
    return gym.make(f"rl_torch:rl_torch/{name}-v0", **kwargs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*TABULAR_ENVS, "DriftingBandit"])
def test_env_passes_check_env_and_has_no_time_limit(name):
    env = create_env(name)
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps is None


@pytest.mark.parametrize("name", TABULAR_ENVS)
def test_transition_table_is_cached(name):
    assert TransitionTable.of(create_env(name)) is TransitionTable.of(create_env(name))


@pytest.mark.parametrize(
    ("name", "action", "rewards"),
    [
        ("RandomWalk5", RandomWalk.LEFT, [0, 0, 0]),
        ("RandomWalk5", RandomWalk.RIGHT, [0, 0, 1]),
        ("RandomWalk19", RandomWalk.LEFT, [0] * 9 + [-1]),
    ],
)
def test_random_walk_terminates_with_its_boundary_reward(name, action, rewards):
    env = create_env(name)
    env.reset(seed=0)
    steps = [env.step(action)[1:3] for _ in rewards]
    assert steps == [(reward, t == len(rewards)) for t, reward in enumerate(rewards, 1)]


def test_long_walk_has_the_termination_probabilities_of_example_9_1():
    table = TransitionTable.of(create_env("RandomWalk1000"))

    def get_termination_probability(book_state):
        outcomes = table.get_outcomes(book_state - 1, 0) + table.get_outcomes(book_state - 1, 1)
        return sum(probability for probability, _, _, terminated in outcomes if terminated) / 2

    assert table.start[500 - 1] == 1
    assert get_termination_probability(1) == pytest.approx(0.5)
    assert get_termination_probability(950) == pytest.approx(0.25)


def test_accept_action_is_rewarded_only_if_a_server_is_free():
    table = TransitionTable.of(create_env("AccessControl"))
    assert table.get_outcomes(3, AccessControl.ACCEPT) == table.get_outcomes(3, AccessControl.REJECT)
    probability, next_state, reward, _ = np.array(table.get_outcomes(4 * 4 + 3, AccessControl.ACCEPT)).T
    assert set(reward) == {8}
    assert probability @ (next_state // 4) == pytest.approx(3 + 7 * 0.06)  # 3 stay free; 7 may become so


def test_baird_features_give_the_values_of_figure_11_1():
    weights = np.array([1, 1, 1, 1, 1, 1, 10, 1])
    assert (Baird.features() @ weights).tolist() == [2 + 1] * 6 + [10 + 2]


def test_bandit_means_follow_a_random_walk():
    env = create_env("DriftingBandit", arms=2000).unwrapped
    env.reset(seed=0)
    for _ in range(100):
        env.step(0)
    assert env.means.std() == pytest.approx(0.01 * 100**0.5, rel=0.05)


def test_bandit_counts_pulls_of_the_best_arm():
    env = create_env("DriftingBandit", noise=0).unwrapped
    env.reset(seed=0)
    for _ in range(30):
        best_mean = env.means.max()
        _, reward, _, _, info = env.step(env.means.argmax())
        assert (reward, info["best_arm"]) == (best_mean, True)
        assert not env.step(env.means.argmin())[-1]["best_arm"]
    assert (env.best_pulls, env.pulls) == (30, 60)


def test_restored_bandit_continues_identically():
    env, restored = create_env("DriftingBandit").unwrapped, create_env("DriftingBandit").unwrapped
    env.reset(seed=0)
    for arm in range(10):
        env.step(arm)
    restored.load_state_dict(json.loads(json.dumps(env.state_dict())))
    restored.np_random.bit_generator.state = env.np_random.bit_generator.state
    assert [restored.step(arm) for arm in range(10)] == [env.step(arm) for arm in range(10)]
    assert restored.state_dict() == env.state_dict()


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("RandomWalk5", "n_states", 0),
        ("RandomWalk5", "max_jump", 1.5),
        ("AccessControl", "free_probability", 2),
        ("AccessControl", "payments", []),
        ("DriftingBandit", "arms", 0),
        ("DriftingBandit", "drift", -1),
    ],
)
def test_invalid_argument_is_named_in_the_error(name, argument, value):
    with pytest.raises(ValueError, match=argument):
        create_env(name, **{argument: value})
