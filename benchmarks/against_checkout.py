"""This checkout's speed as a fraction of another's, on the work of docs/performance.md.

    python benchmarks/against_checkout.py OTHER_CHECKOUT [--only REGEX]

Each checkout runs in a process of its own, on the same core, and they take turns. The times are the best of
each, and the relative speed is the median over the turns, which a slow spell of the machine does not move.
"""

import argparse
import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS, SECONDS = 9, 0.12


def create_matrix_meter(case, interface):
    import matrix
    from scaling import UncompiledEnv, measure_command_line_rate
    from timing import create_meter, create_step_work, create_train_work

    from rl_torch.experiments.experiment import Experiment

    experiment = Experiment(config := matrix.create_config(*case))
    env, method = experiment.env, experiment.method
    if interface == "step":
        is_episodic = not matrix.is_continuing(config)
        return create_meter(
            create_step_work(method, matrix.collect_observations(env), int(env.action_space.n), is_episodic),
            SECONDS,
        )
    measure = create_meter(
        create_train_work(
            UncompiledEnv(env) if interface == "Python env" else env, method, experiment.policy
        ),
        SECONDS,
    )
    if interface != "command line":
        return measure
    steps = f"steps={int(measure() * matrix.COMMAND_SECONDS) + 1}"

    def run_command():
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "config.toml")).write_text(experiment.text, encoding="utf-8")
            return measure_command_line_rate(path, steps)

    return run_command


def get_meter_factories():
    import against_peers
    import gymnasium as gym
    import scaling
    import torch
    from timing import create_meter, create_step_work, create_train_work

    import rl_torch as rl

    def train_network(env, width, engine="auto"):
        head = rl.MLPValue(
            env.observation_space.shape[-1],
            (width, width),
            2 + isinstance(env, scaling.ReplayedTrack),
            layer_norm=True,
        )
        optimizer = rl.optim.ObGD(head.parameters()) if engine == "auto" else scaling.create_sgd(head, 1e-4)
        method = rl.TDLambda(head, optimizer, gamma=0.99, lam=0.8, bootstrap="max", engine=engine)
        return create_train_work(env, method, rl.EpsilonGreedy(0.05))

    def step_head(head, action_count, engine):
        method = rl.TDLambda(head, scaling.create_sgd(head, 1e-5), gamma=0.9, lam=0.8, engine=engine)
        return create_step_work(method, torch.randn(1000, 4).numpy(), action_count)

    works = {
        "tiles on a replayed track": lambda: against_peers.create_tile_work(env=scaling.ReplayedTrack()),
        "MLP on a replayed track": lambda: train_network(scaling.ReplayedTrack(), 32),
        "64 vector environments": lambda: train_network(gym.make_vec("CartPole-v1", 64), 64, "autograd"),
        "step, gated head": lambda: step_head(against_peers.GatedDueling(), 2, "compiled"),
        "step, 64×64": lambda: step_head(against_peers.create_mlp(64), None, "compiled"),
    }
    for width in (64, 256, 1000):
        works[f"step on autograd, width {width}"] = lambda w=width: step_head(
            against_peers.create_mlp(w), None, "autograd"
        )
    for width in (16, 32, 64, 128, 256, 512):
        works[f"Q(λ), width {width}"] = lambda w=width: train_network(gym.make("CartPole-v1"), w)
    works["SARSA(λ) on tiles"] = against_peers.create_tile_work
    return {name: lambda create=create: create_meter(create(), SECONDS) for name, create in works.items()}


def list_row_names():
    import matrix

    cases = itertools.product(matrix.list_cases(full=False), ("step", "train", "Python env", "command line"))
    return [*get_meter_factories(), *("; ".join((*case, interface)) for case, interface in cases)]


def serve():
    """Answers each line, which names a row, with one measured rate."""
    factories = get_meter_factories()

    @functools.lru_cache(1)
    def get_meter(name):
        *case, interface = name.split("; ")
        return create_matrix_meter(case, interface) if case else factories[name]()

    for line in sys.stdin:
        try:
            print(get_meter(line.strip())(), flush=True)
        except ValueError, ArithmeticError:  # not every combination is defined, or stable
            print("nan", flush=True)


def compare(other_checkout, pattern):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            env=os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in (other_checkout, Path(__file__).parents[1])
    ]

    def measure(worker, name):
        print(name, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    print("| Work | The other | This | Relative speed |\n|---|---|---|---|")
    for name in filter(re.compile(pattern).search, list_row_names()):
        round_count = 3 if name.endswith("command line") else ROUNDS
        rounds = [[measure(worker, name) for worker in workers] for _ in range(round_count)]
        other, this = map(max, zip(*rounds, strict=True))
        ratio = statistics.median(second / first for first, second in rounds)
        print(f"| {name} | {1e6 / other:.4g} µs | {1e6 / this:.4g} µs | {ratio:.2f} |", flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other_checkout", nargs="?", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose names match")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
    else:
        compare(options.other_checkout or parser.error("name the other checkout"), options.only)
