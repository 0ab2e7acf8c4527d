"""`rl.train(resume=True)` raises if, and only if, a setting differs from the run's initial one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from resume_harness import check_resume
from run_support import LOGGING_OVERRIDES, MINIMAL_LOGGING, assert_same_run, read_files, run_cli
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl

pytestmark = pytest.mark.filterwarnings("error:The run resumed:rl_torch.core.errors.RunWarning")


class Shaped(rl.TDLambda):
    def __init__(self, *args, bonus, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus

    def reward(self, t):
        return t.reward + self.bonus


class Corridor(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)

    def __init__(self, goal=0):
        self.goal, self.rewards = goal, np.arange(3.0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal += 1
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), self.rewards[action], True, False, {}


def create_car(**attributes):
    env = gym.make("MountainCar-v0", max_episode_steps=7)
    vars(env.unwrapped).update(attributes)
    return env


def create_run(
    env=create_car,
    high=(0.6, 0.07),
    dtype=torch.float64,
    optimizer=None,
    method=rl.TDLambda,
    policy=lambda: rl.EpsilonGreedy(0.1),
    target_policy=lambda: None,
    period=None,
    seed=1,
    **method_settings,
):
    head = rl.LinearValue(rl.TileCoding([-1.2, -0.07], high, 2, 2), 3).to(dtype)
    optimizer = torch.optim.SGD(head.parameters(), **{"lr": 0.01} | (optimizer or {}))
    settings = {"gamma": 0.9, "lam": 0.8, "engine": "autograd"} | method_settings
    extras = {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, period)} if period else None
    return {
        "env": env(),
        "method": method(head, *[] if method is rl.LSTD else [optimizer], **settings),
        "policy": policy(),
        "target_policy": target_policy(),
        "seed": seed,
        "extras": extras,
    }


def scale_rewards(scale):
    return gym.wrappers.TransformReward(create_car(), lambda reward: scale * reward)


def decay_exponentially(rate):
    return rl.EpsilonGreedy(lambda step: rate**step)


def create_corridor(**attributes):
    vars(env := Corridor()).update(attributes)
    return env


def decay_linearly(steps):
    return rl.EpsilonGreedy(rl.LinearSchedule(1, 0, steps))


# The message, the arguments of `create_run` for the first run, and those that then change.
CHANGES = [
    ("optimizer.lr was 0.01, and now it is 0.02", {}, {"optimizer": {"lr": 0.02}}),
    ("optimizer.momentum was 0,", {}, {"optimizer": {"momentum": 0.5}}),
    ("method.gamma was 0.9, and now it is 0.5", {}, {"gamma": 0.5}),
    ("method.lam was 0.8", {}, {"lam": 0}),
    ("method.trace was 'accumulating'", {}, {"trace": "replacing"}),
    ("method.bonus was 1", {"method": Shaped, "bonus": 1}, {"bonus": 2}),
    ("method.epsilon was 1.0", {"method": rl.LSTD}, {"epsilon": 2}),
    ("error_optimizer.weight_decay was 1.0", {"method": rl.TDRC}, {"beta": 0.5}),
    ("seed was 1, and now it is 0", {}, {"seed": 0}),
    ("head.features.high was [0.6, 0.07], and now it is [0.5, 0.07]", {}, {"high": (0.5, 0.07)}),
    ("head.weight.dtype was 'torch.float64'", {}, {"dtype": torch.float32}),
    ("policy.epsilon was 0.1", {}, {"policy": lambda: rl.EpsilonGreedy(0.2)}),
    ("policy.schedule", {}, {"policy": lambda: rl.EpsilonGreedy(rl.LinearSchedule(0.1, 0, 9))}),
    (
        "policy.schedule.steps was 9",
        {"policy": lambda: decay_linearly(9)},
        {"policy": lambda: decay_linearly(8)},
    ),
    (
        "policy.schedule.rate was 0.9",
        {"policy": lambda: decay_exponentially(0.9)},
        {"policy": lambda: decay_exponentially(0.8)},
    ),
    ("policy is another function", {"policy": lambda: lambda obs: 0}, {"policy": lambda: lambda obs: 1}),
    (
        "target_policy.rows",
        {"target_policy": lambda: rl.FixedPolicy([1, 0, 0])},
        {"target_policy": lambda: rl.FixedPolicy([0, 1, 0])},
    ),
    ("scheduler.T_max was 5", {"period": 5}, {"period": 6}),
    ("env.force was 0.001, and now it is 0.003", {}, {"env": lambda: create_car(force=0.003)}),
    ("env/NormalizeReward was absent", {}, {"env": lambda: gym.wrappers.NormalizeReward(create_car())}),
    (
        "TransformReward.func.scale was 2",
        {"env": lambda: scale_rewards(2)},
        {"env": lambda: scale_rewards(3)},
    ),
    ("env.goal was 0", {"env": Corridor}, {"env": lambda: Corridor(goal=1)}),
    ("env.rewards was [0, 1, 2]", {"env": Corridor}, {"env": lambda: create_corridor(rewards=np.ones(3))}),
    (
        "env[1].force was 0.001",
        {"env": lambda: gym.vector.SyncVectorEnv([create_car] * 2)},
        {"env": lambda: gym.vector.SyncVectorEnv([create_car, lambda: create_car(force=1)])},
    ),
]


@pytest.mark.parametrize(
    ("message", "initial", "changes"), CHANGES, ids=[row[0].split()[0] for row in CHANGES]
)
def test_changed_setting_is_named_in_the_error_and_changes_nothing(tmp_path, message, initial, changes):
    options = {"log_dir": tmp_path, "logging": MINIMAL_LOGGING, "resume": True}
    rl.train(**create_run(**initial), steps=10, **options)
    expected_files, changed = read_files(tmp_path), create_run(**initial | changes)
    with pytest.raises(rl.CheckpointError) as raised:
        rl.train(**changed, steps=20, **options)
    assert message in str(raised.value)
    assert read_files(tmp_path) == expected_files and not get_weights(changed["method"].head).any()
    assert rl.train(**create_run(**initial), steps=20, **options).steps == 20


def test_error_lists_three_changed_settings_and_counts_the_rest(tmp_path):
    options = {"log_dir": tmp_path, "logging": MINIMAL_LOGGING, "resume": True}
    rl.train(**create_run(), steps=10, **options)
    with pytest.raises(rl.CheckpointError, match="and 1 more"):
        rl.train(**create_run(gamma=0.5, lam=0, optimizer={"lr": 1, "momentum": 0.5}), steps=20, **options)


def test_equal_values_of_other_types_are_accepted(tmp_path):
    options = {"log_dir": tmp_path, "logging": MINIMAL_LOGGING, "resume": True}
    rl.train(**create_run(gamma=1), steps=10, **options)
    changes = {"gamma": 1.0, "high": np.array([0.6, 0.07]), "optimizer": {"lr": np.float64(0.01)}}
    assert rl.train(**create_run(**changes), steps=20, **options).steps == 20


def test_setting_assigned_between_two_calls_raises(tmp_path):
    arguments, options = create_run(), {"log_dir": tmp_path, "logging": MINIMAL_LOGGING, "resume": True}
    rl.train(**arguments, steps=10, **options)
    arguments["policy"].epsilon = 0.5
    with pytest.raises(rl.CheckpointError, match=r"policy\.epsilon was 0\.1, and now it is 0\.5"):
        rl.train(**arguments, steps=20, **options)


def test_resume_without_a_seed_adopts_the_saved_one(tmp_path):
    options = {"logging": rl.Logging(1, pictures=False), "resume": True}
    rl.train(**create_run(seed=5), steps=10, log_dir=tmp_path, **options)
    rl.train(**(resumed := create_run(seed=None)), steps=20, log_dir=tmp_path, **options)
    rl.train(**(uninterrupted := create_run(seed=5)), steps=20)
    assert get_weights(resumed["method"].head).tolist() == get_weights(uninterrupted["method"].head).tolist()


def test_settings_that_the_run_itself_changed_are_accepted(tmp_path, engine):
    def create_arguments():
        head, policy = create_table_head(44, 2), rl.EpsilonGreedy(0.5)
        method = rl.DifferentialTDLambda(head, create_sgd(head), lam=0.8, engine=engine)

        def callback(result):
            method.optimizer.param_groups[0]["lr"] *= 0.99
            method.lam, policy.epsilon = 0.99 * method.lam, 0.99 * policy.epsilon

        env = gym.make("rl_torch/AccessControl-v0")
        return {"env": env, "method": method, "policy": policy, "callback": callback}

    check_resume(tmp_path, create_arguments)


def test_change_of_engine_is_reported_as_inexact(tmp_path):
    settings = "env.id=FrozenLake-v1", "dtype=float64", *LOGGING_OVERRIDES
    run_cli("train", *settings, "engine=compiled", "steps=20", "--out", tmp_path)
    outcome = run_cli("resume", tmp_path, "engine=autograd", "steps=40")
    assert outcome.status == 0 and "may differ from an uninterrupted run: engine was compiled" in outcome.out


class RandomRewards(Corridor):
    def __init__(self):
        super().__init__()
        self.rewards = np.random.rand(3)


def test_command_seeds_the_constructor_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Random-v0", gym.envs.registration.EnvSpec("Random-v0", RandomRewards))
    settings = "env.id=Random-v0", "engine=autograd", "policy.epsilon=0.5", *LOGGING_OVERRIDES
    run_cli("train", *settings, "steps=10", "log.points=1", "--out", tmp_path / "resumed")
    assert run_cli("resume", tmp_path / "resumed", "steps=20", "log.points=2").status == 0
    run_cli("train", *settings, "steps=20", "log.points=2", "--out", tmp_path / "uninterrupted")
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
