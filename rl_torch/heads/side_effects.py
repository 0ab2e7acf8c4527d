"""Context managers that undo the side effects of calling a head."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.core.compat.torch import get_buffer_dict


@contextlib.contextmanager
def use_eval_mode(head: nn.Module) -> Iterator[None]:
    """Turns off dropout and batch statistics, so that a measurement is that of the head `rl.load` returns."""
    training_modules = [module for module in head.modules() if module.training]
    head.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


@contextlib.contextmanager
def preserve_tensors(tensors: Iterable[Tensor]) -> Iterator[None]:
    copies = [(tensor, tensor.clone()) for tensor in tensors if not tensor.requires_grad]
    try:
        yield
    finally:
        for tensor, previous in copies:
            if not tensor.equal(previous):
                tensor.copy_(previous)


@contextlib.contextmanager
def preserve_buffers_and_rng(head: nn.Module) -> Iterator[None]:
    """Restores the generators that dropout advances, and the buffers that batch norm updates."""
    devices = {parameter.device for parameter in head.parameters() if parameter.is_cuda}
    with preserve_tensors(head.buffers()), torch.random.fork_rng(devices=devices):
        yield


def get_user_modules(head: nn.Module) -> list[nn.Module]:
    return [m for m in head.modules() if not type(m).__module__.startswith(("torch.", "rl_torch."))]


def _copy_contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        return None if value.requires_grad else value.clone()
    return copy.copy(value) if type(value) in (dict, list, deque, np.ndarray) else None


def _restore_contents(value: Any, previous: Any) -> bool:
    """Returns whether `value` had changed."""
    if isinstance(previous, Tensor | np.ndarray):
        if has_changed := not bool(((value == previous) | (previous != previous)).all()):
            value[...] = previous
        return has_changed
    is_dict = isinstance(previous, dict)
    actual, expected = ([*map(id, c.values() if is_dict else c)] for c in (value, previous))
    if actual != expected:
        value.clear()
        (value.update if is_dict else value.extend)(previous)
    return actual != expected


@contextlib.contextmanager
def preserve_attributes(head: nn.Module) -> Iterator[list[str]]:
    """Restores the attributes and buffers of a user's modules.

    The list that it yields receives the names of those that had changed, on exit.
    """
    modules = get_user_modules(head)
    live_dicts = [live for module in modules for live in (vars(module), get_buffer_dict(module))]
    namespaces, live_ids = [(live, dict(live)) for live in live_dicts], set(map(id, live_dicts))
    items = [(name, v) for live in live_dicts for name, v in live.items() if id(v) not in live_ids]
    contents = [(name, value, saved) for name, value in items if (saved := _copy_contents(value)) is not None]
    changed_names: list[str] = []
    try:
        yield changed_names
    finally:
        for live, previous in namespaces:
            changed_names += [name for name in live if previous.get(name, live) is not live[name]]
            for name in live.keys() - previous.keys():
                del live[name]
            live.update(previous)
        changed_names += [name for name, value, previous in contents if _restore_contents(value, previous)]
