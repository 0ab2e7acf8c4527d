"""A config with only `env.id` learns. docs/comparison.md has the same runs over ten seeds."""

import tomllib
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rl_torch.experiments.config import defaults
from rl_torch.experiments.experiment import Experiment
from rl_torch.experiments.sweeps.grid import build_grid

CONFIGS = Path(__file__).parents[1] / "configs"
FIRST_TEST_SEED = 200  # the defaults were chosen on lower seeds

# The minimum for the defaults, as the mean return over the last tenth of a run.
TARGETS = {
    "CartPole-v1": 400,
    "Acrobot-v1": -110,
    "MountainCar-v0": -125,
    "Taxi-v4": 0,
    "FrozenLake-v1": 0.4,
    "Blackjack-v1": -0.1,
}
# Blackjack has no compiled environment, so it has to reach its target in an eighth of the default steps.
OVERRIDES = {"Blackjack-v1": {"steps": 50_000}}
# Some CartPole runs end with low returns, and which ones depends on the machine's rounding.
SEEDS = {"CartPole-v1": 3}


def read_example_config(name):
    return tomllib.loads((CONFIGS / name).read_text(encoding="utf-8"))


def compute_final_return(config, seed, directory):
    experiment = Experiment(config | {"seed": seed, "log": {"value_error": False, "pictures": False}})
    result = experiment.run_training(directory / str(seed))
    return result.returns[np.cumsum(result.lengths) > 0.9 * experiment.config["steps"]].mean()


@pytest.mark.parametrize(("env", "target"), TARGETS.items())
def test_defaults_learn(env, target, tmp_path):
    config = {"env": {"id": env}} | OVERRIDES.get(env, {})
    seeds = range(FIRST_TEST_SEED, FIRST_TEST_SEED + SEEDS.get(env, 1))
    returns = []
    for seed in seeds:
        returns.append(compute_final_return(config, seed, tmp_path))
        if sum(value >= target for value in returns) > len(seeds) / 2:
            break  # the rest could not bring the median below the target
    assert np.median(returns) >= target


@pytest.mark.parametrize("env", TARGETS)
def test_defaults_do_not_depend_on_the_name(env, monkeypatch):
    monkeypatch.setitem(gym.registry, "Nameless-v0", EnvSpec("Nameless-v0", gym.spec(env).entry_point))
    named, nameless = (Experiment({"env": {"id": id}}).config for id in (env, "Nameless-v0"))
    assert named | {"env": None} == nameless | {"env": None}


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (spaces.Discrete(defaults.MAX_TABLE_SIZE + 1), "one_hot"),
        (spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11)]), "one_hot"),
        (spaces.MultiDiscrete([100] * 4), None),
        (spaces.Box(-1, 1, (3,)), "tiles"),
        (spaces.Box(-1, 1, (4,)), None),
        (spaces.Box(-np.inf, np.inf, (2,)), None),
    ],
)
def test_features_follow_the_space(space, kind):
    assert defaults.choose_features_kind(space) == kind


@pytest.mark.parametrize("tasks", ["classic", "combinations", "minatar"])
def test_final_runs_use_a_tuned_value_and_new_seeds(tasks):
    tuning, final = (
        build_grid(read_example_config(f"comparison/{tasks}_{stage}.toml")) for stage in ("tuning", "final")
    )
    assert not set(tuning.seeds) & set(final.seeds)
    tuned = [(setting.name, setting.changes) for setting in tuning.settings]
    assert all((setting.name, setting.changes) in tuned for setting in final.settings)
    assert len(set(Counter(name for name, _ in tuned).values())) == 1  # as many trials for each rule
