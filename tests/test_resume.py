"""A run that is interrupted and resumed, twice and in mid-episode, equals an uninterrupted one."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from resume_harness import check_resume, create_prediction_run
from run_support import (
    LOGGING_OVERRIDES,
    MINIMAL_LOGGING,
    Spy,
    assert_same_run,
    read_curves,
    read_files,
    run_cli,
)
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl
from rl_torch.experiments.config import kinds

pytestmark = pytest.mark.filterwarnings("error:The run resumed:rl_torch.core.errors.RunWarning")


def create_cliff():
    return gym.make("CliffWalking-v1", max_episode_steps=11, is_slippery=True)


def create_policy():
    return rl.EpsilonGreedy(rl.LinearSchedule(1, 0.1, 40))


def create_tabular_method(method_class, settings, engine, optimizer=create_sgd):
    head = create_table_head(48, 4)
    return method_class(
        head, *[] if method_class is rl.LSTD else [optimizer(head)], engine=engine, **settings
    )


TRACE_SETTINGS = {"gamma": 0.9, "lam": 0.8}
METHODS = {
    "td_lambda": TRACE_SETTINGS | {"bootstrap": "max", "trace": "replacing"},
    "n_step": {"gamma": 0.9, "n": 4, "bootstrap": "expected"},
    "gradient_mc": {"gamma": 0.9, "first_visit": True},
    "lambda_return": TRACE_SETTINGS,
    "truncated_lambda_return": TRACE_SETTINGS | {"n": 4},
    "true_online_td_lambda": TRACE_SETTINGS,
    "differential_td_lambda": {"lam": 0.8},
    "differential_n_step": {"n": 3},
    "emphatic_td_lambda": TRACE_SETTINGS,
    "tdc": TRACE_SETTINGS,
    "tdrc": TRACE_SETTINGS,
    "qrc": TRACE_SETTINGS,
    "lstd": TRACE_SETTINGS,
    "swift_td": TRACE_SETTINGS,
}


@pytest.mark.parametrize("name", kinds.KINDS["method"])
def test_every_method_resumes(tmp_path, engine, name):
    """The heads have the types of those in test_methods.py, whose kernels these runs share."""
    method_class = kinds.KINDS["method"][name]

    def create_arguments():
        if name not in ("gradient_mc", "lambda_return", "truncated_lambda_return"):
            return {
                "env": create_cliff(),
                "method": create_tabular_method(method_class, METHODS[name], engine),
                "policy": create_policy(),
            }
        torch.manual_seed(0)
        head = rl.MLPValue(rl.OneHot(48), (8,), 4).double()
        method = method_class(head, create_sgd(head, 1e-3), engine=engine, **METHODS[name])
        return {"env": create_cliff(), "method": method, "policy": create_policy()}

    check_resume(tmp_path, create_arguments)


OPTIMIZERS = {
    "momentum": lambda head: torch.optim.SGD(head.parameters(), lr=1e-3, momentum=0.9),
    "adam": lambda head: torch.optim.Adam(head.parameters(), lr=1e-2),
    "obgd": lambda head: rl.optim.ObGD(head.parameters()),
    "adaptive": lambda head: rl.optim.Adaptive(head.parameters()),
    "intentional": lambda head: rl.optim.Intentional(head.parameters()),
}


def create_mlp_method(optimizer, engine):
    torch.manual_seed(0)
    head = rl.MLPValue(4, (8,), 2, layer_norm=True, normalize=True, scale_rewards=True).double()
    return rl.TDLambda(head, OPTIMIZERS[optimizer](head), **TRACE_SETTINGS, engine=engine)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_normalizers_and_schedulers_resume(tmp_path, engine, optimizer):
    def create_arguments():
        method = create_mlp_method(optimizer, engine)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(method.optimizer, 12)
        arguments = {"env": gym.make("CartPole-v1"), "method": method, "policy": create_policy()}
        return arguments | {
            "extras": {"scheduler": scheduler},
            "callback": lambda result: result.steps % 5 or scheduler.step(),
        }

    check_resume(tmp_path, create_arguments)


def test_visit_counts_and_target_policy_resume(tmp_path, engine):
    def create_arguments():
        method = create_tabular_method(
            rl.NStepTD, {"gamma": 0.9, "n": 2}, engine, lambda head: rl.optim.SampleAverage(head.parameters())
        )
        return {
            "env": create_cliff(),
            "method": method,
            "policy": rl.EpsilonGreedy(1),
            "target_policy": create_policy(),
        }

    check_resume(tmp_path, create_arguments)


def create_normalized_env():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))


ENVIRONMENTS = {
    "wrapped": lambda: Spy(gym.make("CartPole-v1")),
    "tuples": lambda: gym.make("Blackjack-v1"),
    "masks": lambda: gym.make("Taxi-v4", max_episode_steps=20, fickle_passenger=True),
    "continuous_actions": lambda: gym.make("Pendulum-v1", max_episode_steps=20),
    "float32_state": lambda: gym.make("Acrobot-v1", max_episode_steps=13),
    "normalising_wrappers": create_normalized_env,
    "sticky_actions": lambda: gym.wrappers.StickyAction(gym.make("CartPole-v1"), 0.5),
    "bandit": lambda: gym.make("rl_torch/DriftingBandit-v0", max_episode_steps=20),
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_environment_resumes(tmp_path, name):
    check_resume(tmp_path, lambda: create_prediction_run(ENVIRONMENTS[name]()))


def test_python_env_resumes_on_the_compiled_engine(tmp_path):
    def create_arguments():
        return {
            "env": Spy(create_cliff()),
            "method": create_tabular_method(rl.TDLambda, TRACE_SETTINGS, "compiled"),
        }

    check_resume(tmp_path, create_arguments)


def test_user_policy_generators_resume(tmp_path):
    def create_arguments():
        generator = np.random.default_rng(0)

        def policy(obs):
            return generator.random(1) + np.random.rand() - random.random() - torch.rand(1).numpy()

        return create_prediction_run(gym.make("Pendulum-v1", max_episode_steps=20), policy=policy)

    check_resume(tmp_path, create_arguments)


def create_vector_env(mode, name="CartPole-v1"):
    return gym.make_vec(name, 3, "sync", {"autoreset_mode": mode}, max_episode_steps=7)


VECTORS = {
    **{mode.name: lambda mode=mode: create_vector_env(mode) for mode in gym.vector.AutoresetMode},
    "native": lambda: gym.make_vec("CartPole-v1", 3, max_episode_steps=7),
    "wrapped": lambda: gym.vector.VectorWrapper(create_vector_env(gym.vector.AutoresetMode.DISABLED)),
    "async": lambda: gym.make_vec("CartPole-v1", 2, "async", max_episode_steps=7),
}


@pytest.mark.parametrize("name", VECTORS)
def test_vector_env_resumes(tmp_path, name):
    def create_arguments():
        return {
            "env": VECTORS[name](),
            "method": create_mlp_method("intentional", "auto"),
            "policy": create_policy(),
        }

    check_resume(tmp_path, create_arguments, stop_steps=(21, 31))  # at 21, every episode has just ended


@pytest.mark.parametrize("name", ["Blackjack-v1", "Pendulum-v1", "Taxi-v4"])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode)[:2])
def test_vector_env_with_other_spaces_resumes(tmp_path, name, mode):
    check_resume(tmp_path, lambda: create_prediction_run(create_vector_env(mode, name)))


def test_pending_windows_of_a_vector_env_resume(tmp_path):
    def create_arguments():
        method = create_tabular_method(rl.NStepTD, {"gamma": 0.9, "n": 4}, "auto")
        return {
            "env": gym.vector.SyncVectorEnv([create_cliff] * 3),
            "method": method,
            "policy": create_policy(),
        }

    check_resume(tmp_path, create_arguments)


def test_schedule_continues_from_the_saved_step(tmp_path):
    def get_final_epsilon(steps):
        policy = rl.EpsilonGreedy(rl.LinearSchedule(1, 0.1, 1000))
        method = create_tabular_method(rl.TDLambda, TRACE_SETTINGS, "compiled")
        rl.train(
            create_cliff(),
            method,
            policy,
            steps=steps,
            log_dir=tmp_path,
            logging=MINIMAL_LOGGING,
            resume=True,
        )
        return policy.epsilon

    assert [get_final_epsilon(500), get_final_epsilon(600)] == pytest.approx([1 - 0.9 * 0.5, 1 - 0.9 * 0.6])


def test_three_runs_of_ten_steps_equal_one_of_thirty(tmp_path, engine):
    def run_training(steps, directory):
        method, options = create_mlp_method("adam", engine), {"logging": MINIMAL_LOGGING, "resume": True}
        rl.train(
            gym.make("CartPole-v1", 8), method, create_policy(), steps=steps, log_dir=directory, **options
        )
        return get_weights(method.head).tolist()

    assert [run_training(steps, tmp_path / "a") for steps in (10, 20, 30)][-1] == run_training(
        30, tmp_path / "b"
    )


def test_logs_are_truncated_to_the_checkpoint(tmp_path):
    def run_training(steps, **options):
        logging = rl.Logging(points=steps, pictures=False, value_error=False)
        arguments = create_prediction_run(gym.make("CartPole-v1", max_episode_steps=1))
        rl.train(**arguments, steps=steps, log_dir=tmp_path, logging=logging, resume=True, **options)

    run_training(4)
    with pytest.raises(ZeroDivisionError):
        run_training(20, callback=lambda result: 1 / 0, every=9)
    assert [step for step, _ in read_curves(tmp_path)["losses/td_error"]] == list(range(1, 10))
    run_training(7)
    assert [step for step, _ in read_curves(tmp_path)["losses/td_error"]] == list(range(1, 8))
    assert np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1)[:, 0].tolist() == [*range(1, 8)]


def test_changed_setup_raises_and_changes_nothing(tmp_path):
    options = {"log_dir": tmp_path, "logging": MINIMAL_LOGGING, "resume": True}
    arguments = {
        "env": create_cliff(),
        "method": create_tabular_method(rl.TDLambda, TRACE_SETTINGS, "autograd"),
    }
    rl.train(**arguments, steps=20, **options)
    expected = read_files(tmp_path)
    for change, message in [
        ({"env": gym.make("CliffWalking-v1")}, "env_options"),
        ({"policy": create_policy()}, "policy was Uniform"),
        ({"method": create_tabular_method(rl.GradientMC, {"gamma": 1}, "autograd")}, "state of TDLambda"),
        (
            {"method": create_tabular_method(rl.TDLambda, TRACE_SETTINGS, "autograd", OPTIMIZERS["adam"])},
            "optimizer is SGD",
        ),
    ]:
        with pytest.raises(rl.CheckpointError, match=message):
            rl.train(**arguments | change, steps=40, **options)
    assert read_files(tmp_path) == expected


LAKE_OVERRIDES = (
    "env.id=FrozenLake-v1",
    "dtype=float64",
    "method.gamma=0.99",
    "policy.epsilon.end=0.01",
    *LOGGING_OVERRIDES,
)


@pytest.mark.parametrize("override", ["engine=compiled", "engine=autograd", "env.num_envs=2"])
def test_resume_command_extends_a_run_and_keeps_the_schedule_length(tmp_path, override):
    short, long = tmp_path / "short", tmp_path / "long"
    settings = (
        "head.initial_weight=1",
        "scheduler.kind=exponential",
        "scheduler.gamma=.9",
        "scheduler.every=7",
    )
    assert (
        run_cli(
            "train", *LAKE_OVERRIDES, *settings, override, "steps=100", "log.points=1", "--out", short
        ).status
        == 0
    )
    assert run_cli("train", short / "config.toml", "steps=200", "log.points=2", "--out", long).status == 0
    assert "after 20" in run_cli("resume", short, "steps=2e2", "log.points=2").out
    assert_same_run(short, long)
    assert (short / "config.toml").read_text() == (long / "config.toml").read_text()
    assert [epsilon for _, epsilon in read_curves(short)["charts/epsilon"]] == pytest.approx([0.01, 0.01])


def test_resume_command_fails_for_changed_settings(tmp_path):
    run_cli("train", *LAKE_OVERRIDES, "engine=autograd", "steps=50", "--out", tmp_path)
    expected = read_files(tmp_path)
    assert "optimizer.lr cannot change" in run_cli("resume", tmp_path, "optimizer.lr=1").err
    assert "already had 50 steps" in run_cli("resume", tmp_path, "steps=10").err
    assert "no such directory" in run_cli("resume", tmp_path / "absent").err
    assert read_files(tmp_path) == expected
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("gamma = 0.99", "gamma = 0.5"))
    assert "was edited" in run_cli("resume", tmp_path, "steps=60").err
