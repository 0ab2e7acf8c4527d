"""Heads × methods × optimizers, through `step`, `train` and the command line."""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from scaling import UncompiledEnv, measure_command_line_rate
from timing import (
    create_step_work,
    create_train_work,
    format_microseconds,
    format_ratio,
    measure_rates,
    print_table,
)

from rl_torch import DivergenceError
from rl_torch.experiments.experiment import Experiment

SECONDS, COMMAND_SECONDS = 0.15, 1.5
CAR, POLE, TAXI = {"id": "MountainCar-v0"}, {"id": "CartPole-v1"}, {"id": "Taxi-v4"}
ENDLESS_CAR = CAR | {"kwargs": {"goal_velocity": 1}}  # which is out of reach
ENDLESS_TABLE = {"id": "rl_torch/AccessControl-v0"}
HEADS = {
    "table": {"env": TAXI},
    "aggregation": {"env": TAXI, "features": {"kind": "state_aggregation"}},
    "tiles": {"env": CAR},
    "tiles per dimension": {"env": CAR, "features": {"kind": "tiles", "per_dimension": True}},
    "hashed tiles, 3M": {
        "env": {"id": "Acrobot-v1"},
        "features": {"kind": "tiles", "tilings": 32, "hash_size": 2**20},
    },
    "raw": {"env": POLE, "head": {"kind": "linear"}},
    "polynomial": {"env": POLE, "head": {"kind": "polynomial", "order": 2, "normalize": False}},
    "Fourier": {"env": CAR, "features": {"kind": "fourier", "order": 7}},
    "RBF": {"env": CAR, "features": {"kind": "rbf", "centers": 8}},
    "concatenated": {
        "env": CAR,
        "features": {"kind": "concatenate", "parts": [{"kind": "tiles"}, {"kind": "fourier"}]},
    },
    "MLP 32×32": {"env": POLE, "head": {"kind": "mlp", "hidden": [32, 32]}},
    "MLP 256×256": {"env": POLE, "head": {"kind": "mlp", "hidden": [256, 256]}},
    "conv": {"env": {"id": "MinAtar/Breakout-v1"}, "head": {"kind": "conv"}},
}
MAIN_HEADS = ("tiles", "MLP 32×32")
OPTIMIZERS = {
    "sgd": {"lr": 1e-5},
    "adam": {"lr": 1e-5},
    "obgd": {},
    "intentional": {},
    "adaptive": {},
    "sample_average": {},
}
COLUMNS = [
    "Head",
    "Method",
    "Optimizer",
    "`step`",
    "`train`",
    "`train`, Python env",
    "Command line",
    "Against TD(λ), SGD",
]


def list_cases(full):
    """All of them, or each head, method and optimizer in turn with the rest held fixed."""
    from rl_torch.experiments.config.kinds import KINDS  # here, as another checkout may lack it

    methods = sorted(KINDS["method"], key=lambda name: name != "td_lambda")
    for head, optimizer, method in itertools.product(HEADS, OPTIMIZERS, methods):
        departures = (method != "td_lambda") + (optimizer != "sgd")
        if full or departures == 0 or (departures == 1 and head in MAIN_HEADS):
            yield head, method, optimizer


def is_continuing(config):
    return config["method"]["kind"].startswith("differential")


def create_config(head, method, optimizer):
    config = HEADS[head] | {"method": {"kind": method}, "policy": {"kind": "epsilon_greedy", "epsilon": 0.1}}
    if is_continuing(config):
        config["env"] = ENDLESS_TABLE if config["env"] == TAXI else ENDLESS_CAR
    if (method, optimizer) != ("lstd", "sgd"):
        config["optimizer"] = {"kind": optimizer, **OPTIMIZERS[optimizer]}
    return config


def collect_observations(env):
    observations = [env.reset(seed=0)[0]]
    for action in np.random.default_rng(0).integers(env.action_space.n, size=500).tolist():
        obs, _, terminated, truncated, _ = env.step(action)
        observations.append(env.reset()[0] if terminated or truncated else obs)
    return observations


def measure_case(config, baseline):
    """Four rates, and the cost in `train` as a multiple of the baseline's."""
    a, b, c, d = map(Experiment, (config, config, config, baseline))
    *speeds, baseline_speed = measure_rates(
        create_step_work(
            a.method,
            collect_observations(a.env),
            int(a.env.action_space.n),
            episodic=not is_continuing(config),
        ),
        create_train_work(b.env, b.method, b.policy),
        create_train_work(UncompiledEnv(c.env), c.method, c.policy),
        create_train_work(d.env, d.method, d.policy),
        seconds=SECONDS,
        rounds=4,
    )
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "config.toml")).write_text(a.text, encoding="utf-8")
        speeds.append(measure_command_line_rate(path, f"steps={int(speeds[1] * COMMAND_SECONDS) + 1}"))
    return *map(format_microseconds, speeds), format_ratio(baseline_speed / speeds[1])


def measure_rows(options):
    for case in list_cases(options.full):
        if options.only in " ".join(case):
            try:
                yield *case, *measure_case(create_config(*case), create_config(case[0], "td_lambda", "sgd"))
            except (ValueError, DivergenceError) as error:  # not every combination is defined, or stable
                print(f"Skipped {', '.join(case)}: {error}", file=sys.stderr)


def run(options):
    print_table(COLUMNS, measure_rows(options))
