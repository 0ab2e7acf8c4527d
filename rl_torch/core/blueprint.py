"""Modules as plain data, so that a checkpoint can rebuild a head without unpickling code."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from rl_torch.core.compat import torch as compat
from rl_torch.core.digest import compute_digest

PUBLIC_PACKAGES = ("rl_torch", "torch.nn")
_get_signature = functools.lru_cache(256)(inspect.signature)


class Rebuildable(nn.Module):
    """A module that records its constructor arguments."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_arguments"] = _copy_data((args, kwargs))
        return module


def _copy_data(value: Any) -> Any:
    """The caller may later edit an array or a list that it passed. Modules are kept by reference."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy_data, value))
    if type(value) is dict:
        return {key: _copy_data(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def get_arguments(module: nn.Module) -> dict[str, Any]:
    """The constructor arguments of a `Rebuildable` by name, with the defaults."""
    if not isinstance(module, Rebuildable):
        return {}
    args, kwargs = module._arguments
    try:
        bound = _get_signature(type(module).__init__).bind(None, *args, **kwargs)
    except TypeError:  # it was allocated without its constructor
        return {}
    bound.apply_defaults()
    parameters = bound.signature.parameters.values()
    extra_keywords: Any = next((bound.arguments[p.name] for p in parameters if p.kind is p.VAR_KEYWORD), {})
    return dict(list(bound.arguments.items())[1:]) | extra_keywords


def contains_module(description: Any) -> bool:
    return type(description) is dict or (type(description) is list and any(map(contains_module, description)))


def compute_constants_digest(module: nn.Module) -> str | None:
    """Covers the module's own arrays that its `state_dict` omits, such as the bounds of tiles."""
    if not (isinstance(module, Rebuildable) and type(module).__module__.startswith("rl_torch.")):
        return None  # a user's buffer may be a cache
    buffers = [getattr(module, name, None) for name in sorted(compat.get_non_persistent_buffer_names(module))]
    # In float32, since `module.float()` rounds them.
    arrays = [buffer.detach().cpu().float().numpy() for buffer in buffers if buffer is not None]
    for value in vars(module).values():
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("rl_torch."):
            arrays += [part for part in vars(value).values() if isinstance(part, np.ndarray)]
    return compute_digest(*arrays, length=10) if arrays else None


def _get_layer_arguments(layer: nn.Module) -> dict[str, Any]:
    """The layers of torch.nn keep each argument as an attribute of the same name."""
    names = _get_signature(type(layer).__init__).parameters
    arguments = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    return arguments | {"bias": arguments["bias"] is not None} if "bias" in arguments else arguments


def describe_value(value: Any) -> Any:
    """`value` in lists, dicts and numbers. Raises TypeError for what has no such description."""
    if isinstance(value, nn.Module):
        cls, submodules = type(value), compat.get_submodule_dict(value)
        if isinstance(value, Rebuildable):
            args, kwargs = value._arguments
        elif cls is nn.Sequential:
            return {"layers": {name: describe_value(layer) for name, layer in submodules.items()}}
        elif cls.__module__.startswith("torch.nn.") and not submodules:
            args, kwargs = (), _get_layer_arguments(value)
        else:
            raise TypeError(f"{cls.__name__} does not record its arguments.")
        # A public name stays valid when its class moves to another file.
        package = next((p for p in PUBLIC_PACKAGES if cls.__module__.startswith(f"{p}.")), None)
        name = f"{package or cls.__module__}:{cls.__qualname__}"
        kwargs = {key: describe_value(item) for key, item in kwargs.items()}
        return {"module": name, "args": describe_value(args), "kwargs": kwargs}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [describe_value(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{value!r} is not plain data.")


def describe_architecture(head: nn.Module) -> list[Any]:
    """What determines a head's output, other than the numbers in its `state_dict`."""
    architecture: list[Any] = [(name, parameter.shape) for name, parameter in head.named_parameters()]
    for part in head.modules():
        settings = {}
        for name, value in vars(part).items():
            is_plain = isinstance(value, int | float | str | list | tuple | np.ndarray)
            if is_plain and name not in ("_arguments", "training"):
                with contextlib.suppress(TypeError):
                    settings[name] = describe_value(value)
        architecture += type(part), settings, compat.is_forward_patched(part), compute_constants_digest(part)
    return architecture


def create_blueprint(head: nn.Module) -> Any:
    """`describe_value(head)`, or None if that would not rebuild `head`, which may have been modified."""
    try:
        description = describe_value(head)
        with torch.random.fork_rng(devices=[]):
            rebuilt = rebuild_value(description)
        return description if describe_architecture(rebuilt) == describe_architecture(head) else None
    except Exception:  # a user's constructor may raise anything, and a run does not depend on this
        return None


def rebuild_value(description: Any) -> Any:
    """The inverse of `describe_value`. It imports nothing, and builds nothing but modules."""
    if isinstance(description, list):
        return [rebuild_value(item) for item in description]
    if not isinstance(description, dict):
        return description
    if "layers" in description:
        layers = description["layers"].items()
        return nn.Sequential(OrderedDict((name, rebuild_value(layer)) for name, layer in layers))
    package, name = description["module"].split(":")
    cls = getattr(sys.modules.get(package), name, None)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module if package == "torch.nn" else Rebuildable)):
        raise TypeError(f"{description['module']} is not an imported head or feature class.")
    kwargs = {key: rebuild_value(value) for key, value in description["kwargs"].items()}
    return cls(*rebuild_value(description["args"]), **kwargs)
