"""Ratios of this package to itself: what size, length, logging and plain environments cost."""

import contextlib
import copy
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from against_peers import create_tile_work
from timing import (
    create_train_work,
    format_microseconds,
    format_rate,
    format_ratio,
    measure_duration,
    measure_rates,
    print_table,
)

import rl_torch as rl
from rl_torch.cli import main
from rl_torch.experiments.experiment import Experiment

COLUMNS = ["What", "Measured", "Goal"]


def create_sgd(head, lr):
    return torch.optim.SGD(head.parameters(), lr)


def measure_weight_scaling():
    def create_table_work(size):
        env = gym.make("MountainCar-v0")
        head = rl.LinearValue(rl.TileCoding.for_space(env.observation_space, hash_size=size), 3)
        method = rl.TDLambda(head, create_sgd(head, 0.1 / 8), gamma=1.0, lam=0.9)
        return create_train_work(env, method, rl.EpsilonGreedy(0.01))

    small, large = measure_rates(create_table_work(20_000), create_table_work(2_000_000))
    yield "Speed with 6M tile weights, against 60k", format_ratio(large / small), "0.5× or more"


def measure_episode_scaling():
    def create_length_work(cls, settings, length):
        env = gym.make("MountainCar-v0", max_episode_steps=length, goal_velocity=1)  # which is out of reach
        head = rl.LinearValue(rl.TileCoding.for_space(env.observation_space), 3)
        return create_train_work(
            env, cls(head, create_sgd(head, 1e-3), gamma=0.99, **settings), rl.EpsilonGreedy(0.1)
        )

    methods = {rl.GradientMC: {}, rl.NStepTD: {"n": 8}, rl.TruncatedLambdaReturn: {"lam": 0.9, "n": 8}}
    for cls in (rl.LambdaReturn, rl.TDLambda, rl.TrueOnlineTDLambda, rl.SwiftTD):
        methods[cls] = {"lam": 0.9}
    costs = []
    for cls, settings in methods.items():
        short, long = measure_rates(
            *(create_length_work(cls, settings, length) for length in (1000, 10_000)), seconds=0.1, rounds=5
        )
        costs.append(10 * short / long)
    yield (
        f"Cost of an episode 10 times as long, over {len(costs)} methods",
        f"{min(costs):.1f} to {max(costs):.1f}×",
        "10×",
    )


class UncompiledEnv(gym.Wrapper):
    """A wrapper that we do not know, so the environment's own `step` runs."""


class ReplayedTrack(gym.Env):
    """Costs next to nothing, so that our share is not a small difference between two noisy timings."""

    def __init__(self):
        real_env = gym.make("MountainCar-v0")
        self.observation_space, self.action_space = real_env.observation_space, real_env.action_space
        self.track, self.time = (
            [real_env.reset(seed=0)[0], *(real_env.step(i // 40 % 2 * 2)[0] for i in range(200))],
            0,
        )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.track[0], {}

    def step(self, action):
        self.time += 1
        return self.track[self.time], -1.0, self.time == 200, False, {}


def measure_python_environment():
    def create_bare_work(env):
        def work(steps):
            env.reset(seed=0)
            for i in range(steps):
                if any(env.step(i % 3)[2:4]):
                    env.reset()

        return work

    for name, env in (
        ("MountainCar", UncompiledEnv(gym.make("MountainCar-v0"))),
        ("a replayed track", ReplayedTrack()),
    ):
        head = rl.MLPValue(2, (32, 32), 3, layer_norm=True)
        method = rl.TDLambda(head, rl.optim.ObGD(head.parameters()), gamma=0.99, lam=0.8)
        alone, *train_rates = measure_rates(
            create_bare_work(env),
            create_tile_work(env=env),
            create_train_work(env, method, rl.EpsilonGreedy()),
        )
        shares = " and ".join(f"{1e6 / rate - 1e6 / alone:.2f}" for rate in train_rates)
        what = "Our part of a step on a Python environment, for tiles and a 32×32 MLP"
        what += f", on {name} ({format_microseconds(alone)} bare)"
        yield what, f"{shares} µs", "under 3 µs"


def create_q_lambda_work(env, cls=rl.TDLambda, width=32):
    head = rl.MLPValue(4, (width, width), 2, layer_norm=True)
    optimizer = rl.optim.ObGD(head.parameters())
    method = cls(head, optimizer, gamma=0.99, lam=0.8, bootstrap="max", engine="compiled")
    return create_train_work(env, method, rl.EpsilonGreedy(0.05))


def measure_compiled_vector():
    ratios = []
    for width in (16, 32, 64):
        envs = gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 64, vectorization_mode="sync")
        one, many = measure_rates(
            *(create_q_lambda_work(env, width=width) for env in envs), seconds=1, rounds=5
        )
        ratios.append(format_ratio(many / one))
    yield "64 CartPoles in a `SyncVectorEnv` against one, at widths 16, 32 and 64", ", ".join(ratios), "1×"


class DoubleQ(rl.TDLambda):
    def __init__(self, head, optimizer, **settings):
        super().__init__(head, optimizer, **settings)
        self.target_ops = self.register_head("target", copy.deepcopy(head))
        self.update_count = 0

    def next_value(self, t):
        if t.terminated:
            return 0.0
        return self.target_ops.value(t.next_obs, int(np.argmax(self.ops.values(t.next_obs))))

    def update(self, t):
        self.update_count += 1
        if self.update_count % 200 == 0:
            self.target_ops.copy_weights(self.ops)
        return super().update(t)


def measure_subclass():
    builtin, custom = measure_rates(
        *(create_q_lambda_work(gym.make("CartPole-v1"), c) for c in (rl.TDLambda, DoubleQ))
    )
    yield (
        f"A user's compiled Double Q(λ) ({format_rate(custom)}), against Q(λ)",
        format_ratio(custom / builtin),
        "0.5×",
    )


def measure_vector_environments():
    def create_vector_work(env):
        head = rl.MLPValue(4, (64, 64), 2, layer_norm=True)
        method = rl.TDLambda(head, create_sgd(head, 1e-4), gamma=0.99, lam=0.8, engine="autograd")
        return create_train_work(env, method, rl.EpsilonGreedy(0.1))

    envs = gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 1), gym.make_vec("CartPole-v1", 64)
    plain, one, many = measure_rates(*map(create_vector_work, envs), seconds=0.5)
    what = f"64 vector environments on autograd ({format_rate(many)}), against"
    yield f"{what} a plain environment", format_ratio(many / plain), "8×"
    yield "The same, against a vector of one", format_ratio(many / one), "8×"


def measure_command_line_rate(*arguments):
    """The rate that `rl-torch train` reports, which leaves out starting Python and compiling."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
            main(["train", *map(str, arguments), "--out", f"{directory}/run"])
        summary = json.loads(Path(directory, "run", "summary.json").read_text(encoding="utf-8"))
    return summary["steps_per_second"] if summary["status"] == "finished" else float("nan")


def measure_logging():
    config, ratios = {"env": {"id": "MountainCar-v0"}, "steps": 40_000_000}, []
    for _ in range(3):
        quiet = Experiment(config)
        rate = rl.train(quiet.env, quiet.method, quiet.policy, steps=config["steps"]).steps_per_second
        ratios.append((rate, measure_command_line_rate("env.id=MountainCar-v0", f"steps={config['steps']}")))
    quiet_rate, logged_rate = map(max, zip(*ratios, strict=True))
    yield (
        "The command line with logging and checkpoints, against `train` without",
        f"{logged_rate / quiet_rate:.0%}",
        "80%",
    )


def measure_checkpoints():
    from rl_torch.runtime.recording.recorder import Recorder  # here, as another checkout may lack it

    def measure_fraction(*arguments):
        spent, write = [], Recorder.write_checkpoint
        with mock.patch.object(
            Recorder, "write_checkpoint", lambda self: spent.append(measure_duration(write, self))
        ):
            whole = measure_duration(measure_command_line_rate, *arguments)
        return sum(spent) / whole

    tiles = measure_fraction("env.id=MountainCar-v0", "steps=100_000_000")
    network = measure_fraction(
        "env.id=CartPole-v1", "head.hidden=[512,512]", "optimizer.kind=adam", "steps=100_000"
    )
    what = "Checkpoints' share of a run of some 20 s, for tiles and a 512×512 MLP with Adam"
    yield what, f"{tiles:.2%} and {network:.2%}", "under 2%"


GROWTH = """
import gymnasium as gym, resource, torch, rl_torch as rl
env = gym.make("MountainCar-v0")
head = rl.LinearValue(rl.TileCoding.for_space(env.observation_space), 3)
method = rl.TDLambda(head, torch.optim.SGD(head.parameters(), 0.1 / 8), gamma=1.0, lam=0.9)
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
seen = []
watch = lambda result: seen.append((result.episodes, resident()))
rl.train(env, method, rl.EpsilonGreedy(0.01), steps=100_000_000, callback=watch, every=1_000_000)
print((seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0]))
"""


def measure_memory():
    if sys.platform == "linux":
        growth = float(subprocess.check_output([sys.executable, "-c", GROWTH]))
        yield "Growth of memory over 100M steps", f"{growth:.0f} bytes an episode", "a record an episode"


FIRST_STEPS = """
import sys, time, gymnasium as gym, torch, rl_torch as rl
env = gym.make("MountainCar-v0")
tiles = rl.TileCoding.for_space(env.observation_space)
head = rl.MLPValue(2, 32, 3) if sys.argv[1] == "mlp" else rl.LinearValue(tiles, 3)
method = rl.TDLambda(head, torch.optim.SGD(head.parameters(), 1e-3), gamma=0.99, lam=0.9)
start = time.perf_counter()
rl.train(env, method, rl.EpsilonGreedy(), steps=10)
print(time.perf_counter() - start)
"""


def measure_startup():
    def measure_seconds(head, cache):
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        return float(
            subprocess.check_output([sys.executable, "-Wignore", "-c", FIRST_STEPS, head], env=environment)
        )

    timings = []
    for head in ("tiles", "mlp"):
        with tempfile.TemporaryDirectory() as cache:
            timings.append((measure_seconds(head, cache), measure_seconds(head, cache)))
    cold, warm = zip(*timings, strict=True)
    yield (
        "Compiling, the first time ever, for tiles and an MLP",
        "{:.1f} and {:.1f} s".format(*cold),
        "under 10 s",
    )
    yield "The same in a later process", "{:.2f} and {:.2f} s".format(*warm), "under 1 s"
    for what, arguments in (("--help", ["--help"]), ("train", ["train", "env.id=CartPole-v1", "stepz=1"])):
        command = [sys.executable, "-m", "rl_torch", *arguments]
        wait = min(
            measure_duration(lambda c=command: subprocess.run(c, capture_output=True)) for _ in range(2)
        )
        yield (
            f"`rl-torch {what}`" + " with a mistyped key" * (what == "train"),
            f"{wait:.2f} s",
            "no compiling",
        )


def run(options):
    parts = (measure_weight_scaling, measure_episode_scaling, measure_python_environment)
    parts += (measure_compiled_vector, measure_vector_environments, measure_subclass)
    parts += (measure_logging, measure_checkpoints, measure_memory, measure_startup)
    print_table(COLUMNS, (row for part in parts if options.only in part.__name__ for row in part()))
