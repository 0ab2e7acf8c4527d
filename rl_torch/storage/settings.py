"""The settings of a run, which a resumed run must share with the saved one."""

import contextlib
import inspect
import time
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from rl_torch.core import blueprint
from rl_torch.core.compat.gymnasium import has_been_reset
from rl_torch.core.compat.torch import MODE_DEPENDENT_LAYERS
from rl_torch.core.snapshot.description import CODE_SUFFIX, Settings, SnapshotDescription, summarize_value
from rl_torch.envs.compiled.selection import get_layers
from rl_torch.methods import LSTD, Method
from rl_torch.storage.env_checkpointer import EnvCheckpointer, create_env_graph, is_used

SCALAR_TYPES = bool | int | float | str | None
EXECUTION_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
MAX_SAMPLE_COUNT, SAMPLING_SECONDS = 16, 1.0  # of new environments, in the search for random attributes
ABSENT = ["absent"]
CONSTANTS_SUFFIX = ".constants"

# By section. "learner" and "objects" must match, "initial_state" where both runs have it, and a change in
# "variables" is reported.
type RunSettings = dict[str, Settings]
type Difference = tuple[str, Any, Any]


def describe_run(method: Method, checkpointer: EnvCheckpointer, extras: Mapping[str, Any]) -> RunSettings:
    description = SnapshotDescription(checkpointer.graph, checkpointer.snapshot, ("env", "policy"))
    learner = describe_method(method) | describe_head(method.head)
    for name, extra in extras.items():
        if isinstance(extra, LRScheduler):
            learner[name] = type(extra).__name__
            learner |= _describe_scalars(name, extra.state_dict())
    envs = [layer for root in checkpointer.named_layers.values() for layer in get_layers(root)]
    is_new = not (any(map(has_been_reset, envs)) or is_used(checkpointer.env))
    sections = {"learner": learner, "objects": description.settings, "variables": description.variables}
    return sections | {"initial_state": description.initial_state if is_new else {}}


def _describe_scalars(prefix: str, values: Mapping[str, Any]) -> Settings:
    """Also sequences of them. A tuple equals a list, which is what a saved config turns it into."""

    def is_scalar(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_scalar, value))
        return isinstance(value, SCALAR_TYPES) or getattr(value, "shape", None) == ()

    names = [name for name in values if not name.startswith("_") and is_scalar(values[name])]
    return {f"{prefix}.{name}": summarize_value(values[name]) for name in names}


def describe_optimizer_groups(prefix: str, groups: list[dict[str, Any]]) -> Settings:
    settings: Settings = {}
    for index, group in enumerate(groups):
        options = {key: value for key, value in group.items() if key not in EXECUTION_OPTIONS}
        name = f"{prefix}.param_groups[{index}]" if len(groups) > 1 else prefix
        settings |= _describe_scalars(name, options)
    return settings


def describe_method(method: Method) -> Settings:
    fields = {name: f.__get__(method) for name, f in method.declared_fields.items() if f.is_setting}
    attributes = {name: value for name, value in vars(method).items() if value is not None}
    if isinstance(method, LSTD):
        attributes["epsilon"] = method.epsilon
    settings = {"method": type(method).__name__} | _describe_scalars("method", attributes | fields)
    for name, estimator in method.backend_selector.estimators.items():
        prefix = name.removesuffix("ops") + "optimizer"
        settings[prefix] = type(estimator.optimizer).__name__
        settings |= describe_optimizer_groups(prefix, estimator.optimizer.param_groups)
    return settings


def describe_head(head: nn.Module) -> Settings:
    """Everything that determines the head's function, apart from the values in its `state_dict`."""
    settings: Settings = {}
    for path, module in head.named_modules(prefix="head"):
        settings |= describe_module(path, module)
    for path, parameter in head.named_parameters(prefix="head"):
        settings[f"{path}.dtype"] = str(parameter.dtype)
        settings[f"{path}.requires_grad"] = parameter.requires_grad
    return settings


def describe_module(path: str, module: nn.Module) -> Settings:
    attributes = dict(vars(module))
    if not isinstance(module, MODE_DEPENDENT_LAYERS):
        del attributes["training"]
    attributes |= {name: value.__name__ for name, value in attributes.items() if inspect.isroutine(value)}
    settings = {path: type(module).__name__} | describe_arguments(path, blueprint.get_arguments(module))
    settings |= _describe_scalars(path, attributes)
    if digest := blueprint.compute_constants_digest(module):
        settings[path + CONSTANTS_SUFFIX] = [f"hash {digest}"]
    return settings


def restore_head_settings(head: nn.Module, saved: Settings) -> None:
    """Restores what a callback has assigned, such as a dropout rate, which no `state_dict` holds."""
    for path, module in head.named_modules(prefix="head"):
        for name, value in list(vars(module).items()):
            saved_value = saved.get(f"{path}.{name}", value)
            if all(isinstance(v, SCALAR_TYPES) for v in (value, saved_value)) and saved_value != value:
                setattr(module, name, saved_value)
    for path, parameter in head.named_parameters(prefix="head"):
        parameter.requires_grad_(saved.get(f"{path}.requires_grad", parameter.requires_grad))


def describe_arguments(path: str, arguments: Mapping[str, Any]) -> Settings:
    """A module among the arguments is described where it is registered."""
    settings = {}
    for name, value in arguments.items():
        with contextlib.suppress(TypeError):  # it is not plain data
            if not blueprint.contains_module(description := blueprint.describe_value(value)):
                settings[f"{path}.{name}"] = summarize_value(description)
    return settings


def find_differences(
    current: Settings, initial: Settings, later: list[Settings], common_keys_only: bool
) -> list[Difference]:
    """Returns each setting whose value the saved run never had: its key, initial and current value.

    A program that is run again has the `initial` values. Objects that are passed again have `later` ones.
    """
    differences = []
    for key in initial | current:
        value, initial_value = current.get(key, ABSENT), initial.get(key, ABSENT)
        if common_keys_only and (ABSENT in (value, initial_value) or key.endswith(CODE_SUFFIX)):
            continue
        later_values = [settings.get(key, ABSENT) for settings in later]
        containers = [v for v in later_values if isinstance(v, list) and v not in (initial_value, ABSENT)]
        is_state = isinstance(initial_value, list) and containers  # the run changes it in place
        if value != initial_value and value not in later_values and not is_state:
            differences.append((key, initial_value, value))
    return differences


def drop_consequences(differences: list[Difference]) -> list[Difference]:
    """Omits the attributes of an object that itself differs, and digests where an argument differs."""
    keys = {key for key, *_ in differences}
    causes = [d for d in differences if not any(d[0][:end] in keys for end, c in enumerate(d[0]) if c == ".")]
    return [cause for cause in causes if not cause[0].endswith(CONSTANTS_SUFFIX)] or causes


def find_random_attributes(env: Any) -> set[str]:
    """The settings that differ between new instances of `env`, since its constructor draws them."""
    inner = env.unwrapped
    prefixes = ["env"]
    if isinstance(inner, gym.vector.SyncVectorEnv):
        prefixes = [f"env[{index}]" for index in range(inner.num_envs)]
        inner = inner.envs[0].unwrapped
    descriptions: list[Settings] = []
    deadline = time.monotonic() + SAMPLING_SECONDS
    with contextlib.suppress(Exception):  # it may need arguments
        while len(descriptions) < 2 or (len(descriptions) < MAX_SAMPLE_COUNT and time.monotonic() < deadline):
            with gym.make(inner.spec, disable_env_checker=True) if inner.spec else type(inner)() as instance:
                graph = create_env_graph(instance.unwrapped)
                description = SnapshotDescription(graph, graph.initial_snapshot, ("env",))
                descriptions.append(description.settings | description.initial_state)
    keys = {key for other in descriptions[1:] for key in other if other[key] != descriptions[0].get(key)}
    return {prefix + key.removeprefix("env") for key in keys for prefix in prefixes}


def format_difference(key: str, initial_value: Any, value: Any) -> str:
    if key.endswith(CODE_SUFFIX):
        return f"{key.removesuffix(CODE_SUFFIX)} is another function"
    initial_text, text = (v[0] if isinstance(v, list) else repr(v) for v in (initial_value, value))
    return f"{key.replace('.cell_contents', '')} was {initial_text}, and now it is {text}"
