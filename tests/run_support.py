"""Fixtures for the tests of runs: small environments, forked processes, and readers of a run's files."""

import contextlib
import io
import multiprocessing
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.errors import OutOfRangeError
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New

import rl_torch as rl
from rl_torch.cli import main

ROOT = Path(__file__).parents[1]
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["forkserver_preload"])
MINIMAL_LOGGING = rl.Logging(points=5, pictures=False, value_error=False)
LOGGING_OVERRIDES = ("log.points=5", "log.pictures=false", "log.value_error=false")


class Spy(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


class FaultyEnv(gym.Env):
    """Episodes of five steps. The 13th step has the fault."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        fault = self.fault if self.steps == 13 else None
        if fault == "raises":
            raise RuntimeError("the simulator crashed")
        obs = {"nan_obs": [0, np.nan], "shape": [0, 0, 0]}.get(fault, [0, 0.5])
        reward = {"nan_reward": np.nan, "no_reward": None}.get(fault, 1.0)
        return np.array(obs, np.float32), reward, self.steps % 5 == 0, False, {}


if "Faulty-v0" not in gym.registry:
    gym.register("Faulty-v0", FaultyEnv, disable_env_checker=True)


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments):
    """Runs `rl-torch` in this process."""
    status, out, err = 0, io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
    return CommandResult(status, out.getvalue(), err.getvalue())


@contextlib.contextmanager
def fork_process(function, *arguments):
    """A process from the fork server. Forking pytest's own process is unsafe, since it has threads."""
    process = FORKSERVER.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def read_checkpoint(directory):
    return torch.load(Path(directory, "checkpoint.pt"), weights_only=True)


def read_curves(directory):
    """Each tag's (step, value) pairs, as TensorBoard's own reader finds them, with nothing purged."""
    curves = {}
    for path in sorted(Path(directory).glob("events.out.tfevents.*")):
        reader = PyRecordReader_New(str(path))
        with contextlib.suppress(OutOfRangeError):
            while True:
                reader.GetNext()
                event = Event.FromString(reader.record())
                for value in event.summary.value:
                    content = value.image if value.HasField("image") else value.simple_value
                    curves.setdefault(value.tag, []).append((event.step, content))
    return curves


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def assert_same_run(directory, expected):
    """Bit for bit: the episodes, the curves, the weights and the optimizer's state."""
    assert (directory / "episodes.csv").read_bytes() == (expected / "episodes.csv").read_bytes()
    actual, reference = (read_curves(path) | {"charts/SPS": None} for path in (directory, expected))
    assert actual == reference
    actual, reference = (read_checkpoint(path)["method"] for path in (directory, expected))
    torch.testing.assert_close(actual["head"], reference["head"], rtol=0, atol=0)
    torch.testing.assert_close(actual["optimizer"]["state"], reference["optimizer"]["state"], rtol=0, atol=0)
    assert any(tensor.any() for tensor in actual["head"].values())
