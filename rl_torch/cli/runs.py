"""The commands for one run: train, resume and evaluate."""

import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from rl_torch.core.errors import EnvError
from rl_torch.experiments.config import parsing
from rl_torch.experiments.run_directories import create_output_directory

if TYPE_CHECKING:
    from rl_torch.experiments.experiment import Experiment


def _use_default_sigint() -> contextlib.ExitStack:
    """SIGINT kills the process. As KeyboardInterrupt, torch's imports would swallow it or crash on it."""
    stack = contextlib.ExitStack()
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
    return stack


def train(*settings: str, out: Path | None = None) -> None:
    """Train one run.

    Args:
        settings: A TOML config, overrides such as env.id=MountainCar-v0 optimizer.lr=0.01, or both.
        out: The run directory. By default, a new one under runs/.
    """
    config = parsing.parse_arguments(settings)
    if "sweep" in config:
        print("The config's [sweep] table is for `rl-torch sweep`. Training the rest as one run.")
    with _use_default_sigint():
        from rl_torch.experiments.experiment import Experiment

        experiment = Experiment(config)
        experiment.create_run()  # validates before the directory is created
    _run_experiment(experiment, out or create_output_directory(experiment.config["env"]["id"]), resume=False)


def resume(folder: Path, /, *settings: str) -> None:
    """Resume a run from its last checkpoint: bit for bit, or with a note that says why not.

    Args:
        folder: The run directory.
        settings: steps=N or episodes=N, counted from the run's start, extends it.
    """
    with _use_default_sigint():
        experiment = _load_experiment(folder, parsing.parse_overrides(settings))
    _run_experiment(experiment, folder, resume=True)


def _load_experiment(directory: Path, overrides: parsing.Config) -> Experiment:
    from rl_torch.experiments.config import kinds
    from rl_torch.experiments.experiment import MUTABLE_KEYS, Experiment
    from rl_torch.storage import checkpoint, run_directory

    root_keys = {parsing.normalize_key(key.split(".")[0]): key for key in overrides}
    if immutable := [key for root_key, key in root_keys.items() if root_key not in MUTABLE_KEYS]:
        raise ValueError(f"{immutable[0]} cannot change in a run. These can: {', '.join(MUTABLE_KEYS)}.")
    if not (path := directory / run_directory.CONFIG).is_file():
        checkpoint.read_checkpoint(directory)  # raises if this is not a run directory
        raise ValueError(f"{directory} has no config. Resume it in Python: rl.train(..., resume=True).")
    if {"steps", "episodes"} & root_keys.keys():  # the new length replaces the previous one, in either unit
        overrides = {"steps": None, "episodes": None} | overrides
    with kinds.is_stored_run.set(True):
        return Experiment(parsing.apply_overrides(parsing.read_config(path), overrides))


def evaluate(folder: Path, /, *, episodes: int = 100, seed: int = 0, epsilon: float = 0.0) -> None:
    """Evaluate the greedy policy of a run's head.

    Args:
        folder: The run directory.
        episodes: The number of episodes.
        seed: The environment's seed.
        epsilon: The probability of a random action.
    """
    import rl_torch as rl
    from rl_torch.experiments.loading import load_env
    from rl_torch.storage import checkpoint, run_directory

    head, saved = rl.load(folder), checkpoint.read_checkpoint(folder)
    env_id, env = load_env(folder, saved)
    if saved["settings"] is None and not (folder / run_directory.CONFIG).exists():
        print("Note: a checkpoint of format 1 does not record attributes assigned to the environment.")
    result = rl.evaluate(env, head, episodes=episodes, seed=seed, epsilon=epsilon)
    error = f" ± {result.returns.std(ddof=1) / episodes**0.5:.3g} (standard error)" if episodes > 1 else ""
    print(f"Mean return {result.returns.mean():.5g}{error} over {episodes} episodes of {env_id}")
    print(f"Mean length {result.lengths.mean():.5g}, {result.truncated.mean():.0%} truncated")


def _run_experiment(experiment: Experiment, directory: Path, resume: bool) -> None:
    from rl_torch.cli import display
    from rl_torch.storage import run_directory

    print(display.format_banner(experiment), flush=True)
    try:
        with display.show_progress(experiment.config) as callback:
            experiment.run_training(directory, resume, callback)
    except Exception as error:
        result = experiment.result
        if result.status == "failed" and result.steps <= 1 and not resume:
            run_directory.delete_run(directory)  # a usage error that only the first step could reveal
        elif result.status == "env_error" and not isinstance(error, EnvError):
            cause = f"The environment raised {type(error).__name__}: {error}"
            raise EnvError(f"At step {result.steps + 1:,}: {cause}") from error
        raise
    finally:
        if experiment.result.status != "running" and run_directory.contains_run(directory):
            print(display.format_summary(experiment.result, directory))
