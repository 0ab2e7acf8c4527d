"""One setting with one seed, as a worker runs it. Only workers import torch."""

import contextlib
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from rl_torch.core.errors import RunWarning
from rl_torch.envs.table import TabularEnv
from rl_torch.experiments.config.parsing import Config, apply_overrides
from rl_torch.experiments.run_directories import Files, read_files, write_files
from rl_torch.experiments.sweeps.stored_defaults import StoredSetting, inherit_defaults
from rl_torch.experiments.sweeps.user_modules import ScriptObjects

MIN_STEPS_FOR_ROLLOUTS = 500_000  # a shorter run costs less than the rollouts that estimate its true values


class Trial(NamedTuple):
    setting_index: int
    config: Config
    script_objects: ScriptObjects
    directory: Path = Path()
    files: Files | None = None  # the content of `directory`, if the worker does not share its file system
    similar_setting: StoredSetting | None = None  # to inherit defaults from, when a sweep is extended


class TrialResult(NamedTuple):
    setting_index: int
    directory: Path
    error: str | None = None
    files: Files | None = None


def check_trial(trial: Trial) -> Config | str:
    """The trial's config with a sweep's defaults, or the message of the error that building it raised."""
    from rl_torch.experiments.experiment import Experiment

    trial.script_objects.install_objects()
    try:
        experiment = Experiment(trial.config)
        with contextlib.closing(experiment.env):
            experiment.create_run()
    except Exception as error:
        return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    config, env, log = trial.config, experiment.env.unwrapped, {"points": 20, "pictures": False}
    has_table = isinstance(env, TabularEnv) or hasattr(env, "P")  # TabularEnv builds P on first access
    if not has_table and experiment.config.get("steps", 0) < MIN_STEPS_FOR_ROLLOUTS:
        log["value_error"] = False
    if trial.similar_setting:
        with contextlib.suppress(Exception):  # if that setting no longer builds, its own check reports it
            config = inherit_defaults(config, experiment.config, trial.similar_setting)
    return apply_overrides(config, {"log": log | config.get("log", {})})


def run_trial(trial: Trial) -> TrialResult:
    """Trains the trial, or resumes it from its checkpoint."""
    from rl_torch.experiments.experiment import Experiment

    if trial.files is not None:
        with tempfile.TemporaryDirectory(prefix="rl_torch_trial_") as name:
            write_files(trial.files, directory := Path(name))
            result = run_trial(trial._replace(directory=directory, files=None))
            return result._replace(directory=trial.directory, files=read_files(directory))
    trial.script_objects.install_objects()
    try:
        with warnings.catch_warnings(action="ignore", category=RunWarning):  # the summary records them
            Experiment(trial.config).run_training(trial.directory, resume=True)
    except Exception as error:
        return TrialResult(trial.setting_index, trial.directory, f"{type(error).__name__}: {error}")
    return TrialResult(trial.setting_index, trial.directory)
