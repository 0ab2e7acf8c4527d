"""Measures sweeps, and prints a Markdown table. It needs Linux, to choose cores, and an idle machine."""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

CONFIG = Path(__file__).parents[1] / "configs/mountain_car_sweep.toml"
SETTINGS, STEPS = 5, 60_000  # as in that config
CORES = sorted(os.sched_getaffinity(0))
# `rl-torch`, which then says what it used. Its workers have ended by the time that atexit calls.
COMMAND = """
import atexit, sys, time
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from rl_torch.cli import main

@atexit.register
def print_usage():
    print(time.process_time(), getrusage(RUSAGE_SELF).ru_maxrss, getrusage(RUSAGE_CHILDREN).ru_maxrss)

main(sys.argv[1:])
"""


class Usage(NamedTuple):
    seconds: float
    own_cpu_seconds: float
    own_kib: float
    worker_kib: float


def run_command(seeds, cores, *arguments):
    """One sweep, from command to exit."""
    with tempfile.TemporaryDirectory() as directory:
        words = ["sweep", CONFIG, *arguments, "--seeds", seeds, "--jobs", cores, "--out", directory]
        start_time = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, "-c", COMMAND, *map(str, words)],
            preexec_fn=lambda: os.sched_setaffinity(0, CORES[:cores]),
            text=True,
        )
        seconds = time.perf_counter() - start_time
    if f"{SETTINGS * seeds:,} finished" not in printed:
        raise RuntimeError(f"Not every trial finished:\n{printed}")
    return Usage(seconds, *map(float, printed.splitlines()[-1].split()))


@functools.cache
def measure_best_seconds(seeds, cores, rounds):
    return min(run_command(seeds, cores).seconds for _ in range(rounds))


def measure_memory(options):
    for seeds in (options.memory_trials // 10 // SETTINGS, options.memory_trials // SETTINGS):
        usage = run_command(seeds, 2, "steps=1000")
        peaks = f"{usage.own_kib / 1024:.0f} MiB, and {usage.worker_kib / 1024:.0f} MiB a worker"
        yield f"Peak memory, {SETTINGS * seeds:,} trials of 1,000 steps", peaks, "flat"


def measure_sweep(options):
    seconds = measure_best_seconds(options.seeds, 2, options.rounds)
    size = f"{options.seeds} seeds × {SETTINGS} step sizes × {STEPS:,} steps"
    yield f"{size}, on two cores", f"{seconds:.1f} s", "under 15 s"


def measure_cores(options):
    one, two = (measure_best_seconds(options.seeds, count, options.rounds) for count in (1, 2))
    yield f"Two cores against one, {SETTINGS * options.seeds} trials", format_speedup(one, two), "1.8×"
    steps = 30 * STEPS * options.seeds
    one, two = (run_command(2, count, f"steps={steps}", "log.value_error=false").seconds for count in (1, 2))
    yield f"Two cores against one, {2 * SETTINGS} trials of {steps:,} steps", format_speedup(one, two), "1.8×"


def format_speedup(one, two):
    return f"{one / two:.2f}× ({one:.1f} s to {two:.1f} s)"


def measure_ray(options):
    if importlib.util.find_spec("ray") is None:
        yield "Through a local Ray", "Ray is not installed", ""
        return
    few, many = (run_command(seeds, 2, "--ray", "local") for seeds in (1, options.seeds))
    per_trial = 1000 / (SETTINGS * (options.seeds - 1))
    yield f"{SETTINGS * options.seeds} trials through a local Ray, on two cores", f"{many.seconds:.1f} s", ""
    yield f"{SETTINGS} trials through a local Ray, which is mostly starting it", f"{few.seconds:.1f} s", ""
    own = (many.own_cpu_seconds - few.own_cpu_seconds) * per_trial
    yield "Processor time of the command itself, per trial on Ray", f"{own:.1f} ms", ""


def measure_trial(options):
    """Training is the steps alone. Building a run and its loop, and all its files, count as the rest."""
    import rl_torch as rl
    from rl_torch.experiments.config.parsing import read_config
    from rl_torch.experiments.experiment import Experiment
    from rl_torch.experiments.sweeps.grid import build_grid

    warnings.simplefilter("ignore", rl.RunWarning)  # one step ends no episode
    grid = build_grid(read_config(CONFIG), seeds=max(2, options.seeds // 3))

    def time_sweep():
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            rl.sweep(CONFIG, seeds=len(grid.seeds), jobs=1, out=directory)
            return time.perf_counter() - start_time

    def time_training(steps):
        seconds = 0.0
        for setting in grid.settings:
            for seed in grid.seeds:
                parts = Experiment(grid.get_config(setting))
                start_time = time.perf_counter()
                rl.train(parts.env, parts.method, parts.policy, steps=steps, seed=seed)
                seconds += time.perf_counter() - start_time
        return seconds

    rounds = [
        (time_sweep(), time_training(STEPS), time_training(1)) for _ in range(1 + options.rounds)
    ]  # one warms up
    total, bare, one_step = (
        1000 * min(times) / (SETTINGS * len(grid.seeds)) for times in zip(*rounds, strict=True)
    )
    training = bare - one_step
    yield (
        f"A trial's cost beyond its training ({training:.0f} ms)",
        f"{total - training:.0f} ms",
        "under 30 ms",
    )


# A child's peak memory starts at its parent's, so `trial`, which imports torch, comes last.
SECTIONS = {name: globals()[f"measure_{name}"] for name in ("sweep", "cores", "ray", "memory", "trial")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all but memory"
    )
    parser.add_argument("--seeds", type=int, default=30, help="fewer make a quick check")
    parser.add_argument("--rounds", type=int, default=2, help="the short timings keep the best of so many")
    parser.add_argument("--memory-trials", type=int, default=10_000, help="compared with a tenth as many")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"unknown section {unknown.pop()}")
    if len(CORES) < 2 or options.seeds < 2 or options.rounds < 1 or options.memory_trials < 10 * SETTINGS:
        parser.error(f"it needs at least 2 cores, 2 seeds, 1 round and {10 * SETTINGS} memory trials")
    run_command(1, 1)  # the first run on a machine compiles the kernels
    print("| Measured | Result | Goal |\n|---|---|---|")
    for name, section in SECTIONS.items():
        if name in (options.sections or SECTIONS.keys() - {"memory"}):
            for row in section(options):
                print(f"| {' | '.join(row)} |", flush=True)
