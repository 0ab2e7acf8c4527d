"""A method that updates only at an episode's end gets a time limit, where the environment has none."""

import shutil

import pytest
from test_sweep_extension import FORMAT_1

from rl_torch.experiments.config.parsing import parse_arguments, read_config
from rl_torch.experiments.experiment import Experiment


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("env.id=CliffWalking-v1 method=gradient_mc", 1000),
        ("env.id=CliffWalking-v1 method=lambda_return env.num_envs=2", 1000),
        ("env.id=Blackjack-v1 method=gradient_mc", 10_000),  # 704 states
        ("env.id=CliffWalking-v1 method=gradient_mc env.max_episode_steps=-1", -1),
        ("env.id=CliffWalking-v1 method=gradient_mc policy=uniform", None),  # truncation would bias it
        ("env.id=CliffWalking-v1 method=truncated_lambda_return", None),
        ("env.id=CliffWalking-v1", None),
        ("env.id=Taxi-v4 method=gradient_mc", None),
    ],
)
def test_default_time_limit(arguments, expected):
    experiment = Experiment(parse_arguments(arguments.split()))
    assert experiment.config["env"].get("max_episode_steps") == expected
    assert Experiment(experiment.config).config == experiment.config


def test_stored_config_of_format_1_gains_no_time_limit(tmp_path):
    shutil.unpack_archive(FORMAT_1, tmp_path)
    stored = read_config(tmp_path / "method.gamma=0.99/seed_1/config.toml")
    assert Experiment(stored).env.spec.max_episode_steps is None


def test_monte_carlo_crosses_the_cliff_on_every_seed(tmp_path):
    """The path along the top edge returns -17, and exploration costs a little more."""
    config = {"env": "CliffWalking-v1", "method": "gradient_mc", "log": {"pictures": False}}
    for seed in range(10):
        assert Experiment(config | {"seed": seed}).run_training(tmp_path / str(seed)).final_return > -25
