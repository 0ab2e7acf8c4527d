"""Saves and loads the attributes that a user assigns to a method or an optimizer."""

import functools
import re
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rl_torch.core.compat.torch import OPTIMIZER_STEPPED_ATTRIBUTE
from rl_torch.core.snapshot.capture import ObjectGraph
from rl_torch.core.snapshot.restore import restore_snapshot
from rl_torch.core.snapshot.serialization import deserialize_builtins, serialize_builtins
from rl_torch.core.structs import Struct, get_user_attributes

ROOT = "self"


@functools.cache
def _get_torch_optimizer_names() -> set[str]:
    """Those of every optimizer, and those that a scheduler adds."""
    return {*vars(torch.optim.Optimizer([torch.zeros(1)], {})), "step", OPTIMIZER_STEPPED_ATTRIBUTE}


def get_own_attributes(owner: Any) -> dict[str, Any]:
    """The attributes of a method or an optimizer that neither this package nor torch has assigned."""
    if type(owner).__module__.startswith("torch."):
        return {}
    attributes = get_user_attributes(owner) if isinstance(owner, Struct) else vars(owner)
    torch_names = _get_torch_optimizer_names() if isinstance(owner, torch.optim.Optimizer) else ()
    # A registered head is saved under its own name, and its ops are built from it.
    built = {name for name, value in attributes.items() if getattr(type(value), "is_built_by_engine", False)}
    return {name: value for name, value in attributes.items() if name not in (*torch_names, *built)}


def _create_graph(owner: Any, attributes: dict[str, Any], external: dict[str, Any]) -> ObjectGraph:
    roots = {"owner": owner, **external}
    group = roots | {ROOT: SimpleNamespace(**attributes)}
    graph = ObjectGraph({ROOT: group}, roots.values(), is_standalone=True)
    graph.code_indexes[ROOT].add_class(type(owner))
    graph.prototypes = [value for value in external.values() if isinstance(value, nn.Module)]
    return graph


def save_attributes(owner: Any, external: dict[str, Any]) -> Tensor | None:
    """`external` names the objects that are saved elsewhere, and that an attribute may refer to."""
    attributes = get_own_attributes(owner)
    while attributes:
        snapshot = _create_graph(owner, attributes, external).initial_snapshot
        if not (opaque_paths := snapshot["opaque"][ROOT]):
            return serialize_builtins(snapshot)
        name = re.split(r"\W", opaque_paths[0])[1]
        if not name.startswith("_"):
            cause = f"the state of {opaque_paths[0]} cannot be read"
            hint = f"Give it state_dict and load_state_dict, or rename it to _{name} to omit it."
            raise TypeError(f"{type(owner).__name__} cannot be saved, since {cause}. {hint}")
        del attributes[name]
    return None


def load_attributes(owner: Any, saved: Tensor | None, external: dict[str, Any]) -> None:
    """Objects are restored in place where they exist. Raises ValueError for one that cannot be created."""
    if saved is None:
        return
    graph = _create_graph(owner, get_own_attributes(owner), external)
    try:
        failures = restore_snapshot(graph, deserialize_builtins(saved))
    except RuntimeError as error:  # from a module of another architecture
        name = type(owner).__name__
        raise ValueError(f"An attribute of {name} does not fit the saved one: {error}") from None
    if failures:
        reason = "cannot be created from a checkpoint, which holds no code. Create it in __init__."
        raise ValueError(f"{failures[0]} of {type(owner).__name__} {reason}")
    vars(owner).update(vars(graph.roots[ROOT]))
