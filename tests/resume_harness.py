"""Interrupts and resumes a run at many steps, and compares it with an uninterrupted one."""

import contextlib
import json
import signal

import gymnasium as gym
import pytest
from run_support import MINIMAL_LOGGING, assert_same_run, read_checkpoint
from support import create_sgd

import rl_torch as rl


def get_resume_notes(directory):
    notes = json.loads((directory / "summary.json").read_text())["notes"]
    return [note for note in notes if note.startswith("The run resumed")]


def run_with_interruptions(directory, create_arguments, steps, stop_steps):
    """`create_arguments` returns new arguments for rl.train, as a new process would have."""

    def train(stop_step=None):
        arguments = {"seed": 3} | create_arguments()
        user_callback = arguments.pop("callback", lambda result: None)

        def callback(result):
            user_callback(result)
            if stop_step and result.steps >= stop_step:
                signal.raise_signal(signal.SIGINT)

        options = {
            "log_dir": directory,
            "logging": MINIMAL_LOGGING,
            "resume": True,
            "callback": callback,
            "every": 1,
        }
        with contextlib.closing(arguments["env"]):
            return rl.train(**arguments, **options, steps=steps)

    for stop_step in stop_steps:
        with pytest.raises(KeyboardInterrupt):
            train(stop_step)
        assert stop_step <= read_checkpoint(directory)["steps"] < steps
    return train()


def check_resume(directory, create_arguments, steps=50, stop_steps=(13, 31)):
    """Returns the result of the resumed run, which must be exact and must not say otherwise."""
    run_with_interruptions(directory / "uninterrupted", create_arguments, steps, ())
    result = run_with_interruptions(directory / "resumed", create_arguments, steps, stop_steps)
    assert get_resume_notes(directory / "resumed") == []
    assert_same_run(directory / "resumed", directory / "uninterrupted")
    return result


def create_prediction_run(env, policy=None, engine="autograd", lr=1e-3):
    """Linear TD(λ), whose weights depend on every observation and reward."""
    space = getattr(env, "single_observation_space", env.observation_space)
    features = (rl.Raw if isinstance(space, gym.spaces.Box) else rl.Concatenate).for_space(space)
    head = rl.LinearValue(features, initial_weight=0.01).double()
    method = rl.TDLambda(head, create_sgd(head, lr), gamma=0.9, lam=0.8, engine=engine)
    return {"env": env, "method": method, "policy": policy}
