"""`rl.train`."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, Literal

import gymnasium as gym

from rl_torch.methods import Method
from rl_torch.runtime.recording.recorder import Logging
from rl_torch.runtime.recording.run_state import check_extras
from rl_torch.runtime.result import Result
from rl_torch.runtime.run import Callback, Run
from rl_torch.storage.run_directory import RunDirectory


def train(
    env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any],
    method: Method,
    policy: Any = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    target_policy: Any = None,
    callback: Callback | None = None,
    every: int | Literal["episode"] = 1000,
    log_dir: str | os.PathLike[str] | None = None,
    logging: Logging | None = None,
    resume: bool = False,
    extras: Mapping[str, Any] | None = None,
) -> Result:
    """Trains from a fresh episode until `steps` or `episodes` is reached, whichever is first.

    Args:
        policy: None (uniform), an `rl.Policy`, or a function `obs -> action`.
        seed: Without one, the first call on a head uses 0, and each later call a seed that follows from it.
        target_policy: The policy whose values are learned, by importance sampling.
        callback: Called with the result so far, `every` so many steps or "episode". True stops the run.
        log_dir: Becomes a run directory, with what `logging` selects.
        resume: Continues from its checkpoint, if it has one, with `steps` and `episodes` counted from the
            run's start. Raises `CheckpointError` if a setting differs from what the run started with.
        extras: Further objects to checkpoint, by their `state_dict`.
    """
    if resume and log_dir is None:
        raise ValueError("resume needs the log_dir of the run.")
    if not isinstance(logging, Logging | None):
        raise TypeError(f"logging must be an rl.Logging, got {logging!r}.")
    run = Run(env, method, policy, target_policy, steps, episodes, seed, is_resumable=log_dir is not None)
    run.explains_engine = True
    if callback is not None:
        run.set_callback(callback, every)
    if log_dir is None:
        return run.execute()
    check_extras(extras or {})
    with contextlib.closing(RunDirectory(log_dir, resume)) as run_directory:
        return run.execute_in(run_directory, logging or Logging(), extras or {})
