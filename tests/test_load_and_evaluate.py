import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from run_support import LOGGING_OVERRIDES, MINIMAL_LOGGING, run_cli
from support import create_sgd, create_table_head, get_weights
from torch import nn

import rl_torch as rl


class UserHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, obs):
        return self.layer(obs).tanh()


def train_head(head, directory):
    method = rl.TDLambda(head, create_sgd(head, 0.01), gamma=0.9, lam=0.5, engine="autograd")
    rl.train(
        gym.make("CartPole-v1", max_episode_steps=5),
        method,
        steps=10,
        log_dir=directory,
        logging=MINIMAL_LOGGING,
    )
    return head


HEADS = {
    "tiles": lambda: rl.LinearValue(rl.TileCoding([-1] * 4, [1] * 4, 4, 3, hash_size=64), 2),
    "polynomial": lambda: rl.PolynomialValue(4, degree=2, normalize=True).double(),
    "mlp": lambda: rl.MLPValue(4, (8,), 2, layer_norm=True, normalize=True, scale_rewards=True),
    "sequential": lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.LeakyReLU(0.3), nn.Linear(3, 1)),
}


@pytest.mark.parametrize("name", HEADS)
def test_loaded_head_matches_the_trained_head(tmp_path, name):
    head = train_head(HEADS[name](), tmp_path)
    obs, loaded = torch.randn(9, 4, dtype=next(head.parameters()).dtype), rl.load(str(tmp_path))
    assert torch.equal(loaded(obs), head(obs)) and head(obs).any() and not loaded.training


def test_user_head_is_loaded_into_a_given_instance(tmp_path):
    head = train_head(UserHead(), tmp_path)
    with pytest.raises(rl.CheckpointError, match="head=MyHead"):
        rl.load(tmp_path)
    with pytest.raises(rl.CheckpointError, match="shapes"):
        rl.load(tmp_path, nn.Linear(4, 1))
    assert get_weights(rl.load(tmp_path, UserHead())).tolist() == get_weights(head).tolist()


def test_evaluation_is_greedy_and_changes_nothing(tmp_path):
    env, head = gym.make("CliffWalking-v1"), create_table_head(48, 4)
    head.weight.data[:] = torch.from_numpy(rl.exact.optimal_action_values(env, 0.99).T)
    expected = get_weights(head).tolist()
    assert rl.evaluate(env, head, episodes=3).returns.tolist() == [-13] * 3  # up, 11 right, down
    assert rl.evaluate(env, head, episodes=50, epsilon=0.5).returns.mean() < -13
    assert get_weights(head).tolist() == expected and head.training

    method = rl.TDLambda(head, create_sgd(head, 0), gamma=1, lam=0, engine="autograd")
    rl.train(env, method, rl.EpsilonGreedy(0), episodes=1, log_dir=tmp_path, logging=MINIMAL_LOGGING)
    assert (
        "Mean return -13 ± 0 (standard error) over 5 episodes"
        in run_cli("evaluate", tmp_path, "--episodes", 5).out
    )


def test_evaluation_truncates_at_max_episode_steps():
    head = create_table_head(48, 4)
    head.weight.data[0] = 1  # always up
    result = rl.evaluate(gym.make("CliffWalking-v1"), head, episodes=2, max_episode_steps=30)
    assert result.returns.tolist() == [-30, -30] and result.truncated.all()


def test_evaluate_command_uses_the_saved_env_and_needs_action_values(tmp_path):
    settings = (
        "env.id=CliffWalking-v1",
        "env.max_episode_steps=3",
        "dtype=float64",
        "engine=autograd",
        "steps=9",
    )
    run_cli("train", *settings, *LOGGING_OVERRIDES, "--out", tmp_path / "q")
    assert "Mean length 3, 100% truncated" in run_cli("evaluate", tmp_path / "q").out
    run_cli("train", *settings, *LOGGING_OVERRIDES, "policy=uniform", "--out", tmp_path / "v")
    assert "no greedy policy" in run_cli("evaluate", tmp_path / "v").err
    assert "episodes must be" in run_cli("evaluate", tmp_path / "q", "--episodes", 0).err


@pytest.mark.parametrize("feature_class", [rl.TileCoding, rl.Fourier, rl.RBF])
def test_bounds_edited_in_place_change_neither_the_head_nor_the_loaded_one(tmp_path, feature_class):
    low, high, obs = np.full(4, -1.0), [1.0] * 4, torch.randn(9, 4)
    head, reference = (rl.LinearValue(feature_class(bound, high, 2)) for bound in (low, low.copy()))
    low *= 3
    high[0] = 5.0
    reference.load_state_dict(train_head(head, tmp_path).state_dict())
    assert torch.equal(head(obs), reference(obs)) and torch.equal(rl.load(tmp_path)(obs), head(obs))


def test_weights_are_never_loaded_through_other_features(tmp_path):
    def create_tiles(bound):
        return rl.TileCoding([-bound] * 4, [bound] * 4, 2, 2)

    head = rl.LinearValue(create_tiles(1))
    head.features = create_tiles(2)
    train_head(head, tmp_path)
    with pytest.raises(rl.CheckpointError, match="head=MyHead"):
        rl.load(tmp_path)
    with pytest.raises(rl.CheckpointError, match=r"head\.features\.low was \[-2, -2, -2, -2\]"):
        rl.load(tmp_path, rl.LinearValue(create_tiles(1)))
    assert torch.equal(rl.load(tmp_path, rl.LinearValue(create_tiles(2))).weight, head.weight)


def train_momentum_policy(env, directory):
    """Accelerates in the direction of the velocity."""
    head = rl.LinearValue(2, 3)
    head.weight.data[:, 1] = torch.tensor([-1.0, 0.0, 1.0])
    method = rl.TDLambda(head, create_sgd(head, 0), gamma=1, lam=0, engine="autograd")
    rl.train(env, method, rl.EpsilonGreedy(0), episodes=1, log_dir=directory, logging=MINIMAL_LOGGING)
    return head


def test_evaluate_command_restores_env_attributes(tmp_path):
    env = gym.make("MountainCar-v0")
    env.unwrapped.force = 0.003
    head = train_momentum_policy(env, tmp_path)
    expected, default = (
        rl.evaluate(e, head, episodes=5).returns.mean() for e in (env, gym.make(env.spec.id))
    )
    assert expected > default + 50
    assert f"Mean return {expected:.5g} " in run_cli("evaluate", tmp_path, "--episodes", 5).out


def test_evaluate_command_fails_if_it_cannot_rebuild_the_env(tmp_path):
    env = gym.make("MountainCar-v0")
    env.unwrapped.terrain = np.zeros(10_000)  # too large to be stored, since the run does not change it
    train_momentum_policy(env, tmp_path)
    status, _, err = run_cli("evaluate", tmp_path)
    assert status == 2 and "env.terrain" in err and "rl.evaluate(env" in err


class Threshold(gym.Env):
    """One step, which pays 1 for action 1. Training sees 0 and 10, and evaluation only 10."""

    observation_space, action_space = gym.spaces.Box(0, 10, (1,)), gym.spaces.Discrete(2)

    def __init__(self, observations=(10,)):
        self.observations = observations

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.choice(self.observations)])
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action), True, False, {}


def create_normalized(observations=(10,)):
    return gym.wrappers.NormalizeObservation(Threshold(observations))


def create_threshold_method():
    """Takes action 1 above 0.5. The training statistics map 10 to about 1, and new ones map it to about 0."""
    head = rl.LinearValue(1, 2)
    head.weight.data[1] = torch.tensor([1.0, -0.5])
    return rl.TDLambda(head, create_sgd(head, 0), gamma=1, lam=0, engine="autograd")


NORMALIZED = {
    "single": lambda: create_normalized((0, 10)),
    "members": lambda: gym.vector.SyncVectorEnv([lambda x=x: create_normalized((x,)) for x in (0, 10)]),
    "vector": lambda: gym.wrappers.vector.NormalizeObservation(
        gym.vector.SyncVectorEnv([lambda: Threshold((0, 10))] * 2)
    ),
}


@pytest.mark.parametrize("name", NORMALIZED)
def test_evaluation_applies_the_training_statistics(tmp_path, name):
    method, returns = create_threshold_method(), []

    def record_return(head, env):
        returns.append(rl.evaluate(env, head, episodes=5).returns.mean())

    options = {"callback": lambda _: record_return(method.head, create_normalized()), "every": 50}
    rl.train(NORMALIZED[name](), method, steps=60, log_dir=tmp_path, logging=MINIMAL_LOGGING, **options)
    for head in (method.head, copy.deepcopy(method.head), rl.load(tmp_path)):
        record_return(head, new_env := create_normalized())
        record_return(head, Threshold())
        assert new_env.obs_rms.count < 1 and new_env.update_running_mean
    assert returns == [1] * 7


def test_evaluation_leaves_the_training_wrappers_unchanged(engine):
    head = rl.LinearValue(rl.TileCoding([-2], [2], 2, 2), 2).double()
    env = gym.wrappers.NormalizeReward(create_normalized((0, 10)))
    rl.train(env, rl.TDLambda(head, create_sgd(head), gamma=1, lam=0, engine=engine), steps=20)

    def get_state():
        return repr(
            [vars(env.return_rms), env.discounted_reward, vars(env.env.obs_rms), env.update_running_mean]
        )

    expected = get_state()
    rl.evaluate(env, head, episodes=5)
    assert get_state() == expected


def test_evaluation_without_training_statistics_raises():
    method = create_threshold_method()
    with pytest.raises(ValueError, match="no training statistics"):
        rl.evaluate(create_normalized(), method.head)
    rl.train(create_normalized(), method, steps=5)
    with pytest.raises(ValueError, match="trained under NormalizeObservation"):
        rl.evaluate(gym.wrappers.ClipReward(Threshold(), 0, 1), method.head)
