"""Clocks and tables. Every rate is in steps per second."""

import time
import warnings

import numpy as np

import rl_torch as rl

ROUNDS = 9
SECONDS = 0.25  # of each timed interval

warnings.simplefilter("ignore", rl.RunWarning)  # the first intervals are too short to end an episode


def create_meter(work, seconds=SECONDS):
    """A function that times one interval of `work(steps)`, and returns its rate."""
    for steps in (8, 8):  # the first call compiles it, and the second its abandoning an episode
        work(steps)
    while (taken := measure_duration(work, steps)) < seconds / 2 or measure_duration(
        work, steps
    ) < seconds / 2:
        steps *= 4
    steps = max(8, int(steps * seconds / taken))
    return lambda: steps / measure_duration(work, steps)


def measure_duration(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def measure_in_turns(meters, rounds=ROUNDS):
    """The best rate of each. They take turns, so a slow spell of the machine hits them all."""
    return np.max([[measure() for measure in meters] for _ in range(rounds)], axis=0).tolist()


def measure_rates(*works, seconds=SECONDS, rounds=ROUNDS):
    return measure_in_turns([create_meter(work, seconds) for work in works], rounds)


def create_train_work(env, method, policy):
    return lambda steps: rl.train(env, method, policy, steps=steps)


def create_step_work(method, observations, n_actions=None, episodic=True):
    """Calls `step` on these observations in turn, in episodes of 100 steps."""
    observations = list(observations)
    last, end = len(observations) - 1, 99 if episodic else None

    def predict(steps):
        for i in range(steps):
            j = i % last
            method.step(observations[j], 1.0, observations[j + 1], i % 100 == end)

    def control(steps):
        for i in range(steps):
            j, action, after = i % last, i % n_actions, (i + 1) % n_actions
            method.step(
                observations[j], 1.0, observations[j + 1], i % 100 == end, action=action, next_action=after
            )

    return control if n_actions else predict


def format_rate(rate):
    return f"{rate / 1e6:.3g}M/s" if rate >= 1e6 else f"{rate / 1e3:.3g}k/s"


def format_microseconds(rate):
    return f"{1e6 / rate:,.0f} µs" if rate < 1e4 else f"{1e6 / rate:.3g} µs"


def format_ratio(ratio):
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def print_table(columns, rows):
    """As Markdown, a row at a time."""
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
