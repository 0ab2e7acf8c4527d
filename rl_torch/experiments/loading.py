"""Rebuilds the head and the environment of a saved run."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rl_torch.core import blueprint
from rl_torch.core.errors import CheckpointError
from rl_torch.core.randomness import seed_global_generators
from rl_torch.core.snapshot.description import Settings, SnapshotDescription
from rl_torch.core.snapshot.restore import restore_snapshot
from rl_torch.core.snapshot.serialization import deserialize_builtins
from rl_torch.experiments.config.parsing import read_config
from rl_torch.features import Features
from rl_torch.runtime.recording.run_state import is_other_version
from rl_torch.storage import checkpoint, normalization, run_directory, settings
from rl_torch.storage.env_checkpointer import create_env_graph

EVALUATION_HINT = "Evaluate it in Python: rl.evaluate(env, rl.load(folder))."


def load(folder: str | os.PathLike[str], head: nn.Module | None = None) -> nn.Module:
    """Loads the head of a saved run, on the CPU and in eval mode. No code is unpickled.

    Args:
        folder: The run directory.
        head: A new instance to load the weights into. A custom class needs it if the run has no config.
            With a config, the class is imported and built from that.
    """
    saved = checkpoint.read_checkpoint(Path(folder))
    weights = saved["method"]["head"]
    if head is None:
        head = _rebuild_head(Path(folder), saved["blueprint"])
        name, parameter = next(head.named_parameters())
        if name in weights and weights[name].dtype != parameter.dtype:
            head.to(weights[name].dtype)
    expected = {name: tuple(getattr(value, "shape", ())) for name, value in weights.items()}
    actual = {name: tuple(getattr(value, "shape", ())) for name, value in head.state_dict().items()}
    if expected != actual:
        raise CheckpointError(f"The saved head has shapes {expected}, and this one has {actual}.")
    if saved["settings"] is not None:
        _check_features(head, deserialize_builtins(saved["settings"])["latest"]["learner"])
    head.load_state_dict(weights)
    normalization.import_statistics(head, saved["statistics"])
    return head.eval()


def _rebuild_head(directory: Path, description: object) -> nn.Module:
    if description is not None:
        # A TypeError means a custom class that is not imported, which the config may name.
        with contextlib.suppress(TypeError), torch.random.fork_rng(devices=[]):
            return blueprint.rebuild_value(description)
    if not (config_path := directory / run_directory.CONFIG).exists():
        message = f"The head in {directory} has a custom class, and a checkpoint holds no code."
        raise CheckpointError(f"{message} Pass a new instance: rl.load(folder, head=MyHead(...)).")
    from rl_torch.experiments.config import kinds
    from rl_torch.experiments.experiment import Experiment

    with kinds.is_stored_run.set(True):
        experiment = Experiment(read_config(config_path) | {"device": "cpu", "engine": "autograd"})
    experiment.env.close()
    return experiment.head


def _check_features(head: nn.Module, saved_settings: Settings) -> None:
    """With other features the weights compute another function, even if the shapes agree."""
    current: Settings = {}
    for path, module in head.named_modules(prefix="head"):
        if isinstance(module, Features) and type(module).__module__.startswith("rl_torch."):
            current |= settings.describe_module(path, module)
    differences = settings.find_differences(current, saved_settings, [], common_keys_only=True)
    # Different arguments may be equivalent, so only the constants that they produce are compared.
    if any(key.endswith((settings.CONSTANTS_SUFFIX, ".sigma")) for key, *_ in differences):
        difference = settings.format_difference(*settings.drop_consequences(differences)[0])
        raise CheckpointError(f"The saved head has other features: {difference}. Build them as in training.")


def load_env(directory: Path, saved: dict[str, Any]) -> tuple[str, Any]:
    """The id and one instance of the run's environment, built as in training. `saved` is its checkpoint."""
    from rl_torch.experiments.config import environments, kinds

    setup, config_path, is_edited = saved["setup"], directory / run_directory.CONFIG, False
    if config_path.exists():
        arguments = read_config(config_path)["env"]
        is_edited = arguments != saved["extras"].get("config", {}).get("env")
    elif setup["env_options"]:
        arguments = {"id": setup["env"], **setup["env_options"]}
    else:
        raise ValueError(f"This run's environment was built in Python. {EVALUATION_HINT}")
    with seed_global_generators(saved["interaction"]["seed"]), kinds.is_stored_run.set(True):
        env = environments.make_env(**arguments | {"num_envs": None})
    if not is_edited and saved["settings"] is not None and setup["num_envs"] == "none":
        _restore_env_attributes(env, saved, only_if_different=config_path.exists())
    return arguments["id"], env


def _restore_env_attributes(env: Any, saved: dict[str, Any], only_if_different: bool) -> None:
    graph, objects = create_env_graph(env), deserialize_builtins(saved["settings"])["latest"]["objects"]
    saved_settings = {key: value for key, value in objects.items() if key.startswith("env")}

    def find_differences() -> list[settings.Difference]:
        current = SnapshotDescription(graph, graph.capture_snapshot(), ("env",)).settings
        is_upgraded = is_other_version(saved["platform"])
        current = {key: value for key, value in current.items() if key in saved_settings}
        return settings.find_differences(current, saved_settings, [], common_keys_only=is_upgraded)

    if only_if_different and not find_differences():
        return
    state = saved["interaction"]["env"]
    graph.bulk_digests, snapshot = state["bulk_digests"], deserialize_builtins(state["snapshot"])
    env.reset(seed=0)
    restore_snapshot(graph, snapshot | {"variables": {}})
    if differences := settings.drop_consequences(find_differences()):
        difference = settings.format_difference(*differences[0])
        raise CheckpointError(f"The run's environment cannot be rebuilt: its {difference}. {EVALUATION_HINT}")
