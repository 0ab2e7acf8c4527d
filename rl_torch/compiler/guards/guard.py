"""Detects a change to anything that a build depends on. It runs after all Python code, so it is quick."""

import gc
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.compiler.guards.containers import ContainerWatch, Snapshot, count_events, take_snapshot
from rl_torch.compiler.guards.tensor_layout import MAX_INLINE_DIMENSIONS, Word, get_layout
from rl_torch.compiler.guards.user_code import create_readers, list_class_functions
from rl_torch.core.compat import torch as compat

MODULE_ATTRIBUTES = {*vars(nn.Identity()), "_arguments"}
count_events(compat.SHARE_MEMORY_LOCKS)


class Guard:
    """Containers and tensors are compared by a kernel. For the rest, `readers` are polled for `expected`."""

    def __init__(self, is_known_module: Callable[[nn.Module], bool]) -> None:
        self.is_known_module = is_known_module
        self.readers: list[Callable[[], Any]] = []
        self.expected: list[Any] = []
        self._snapshots: dict[int, Snapshot] = {}
        self._seen: set[int] = set()
        self.unwatched_parameters: list[Tensor] = []  # whose version the kernel cannot increment
        self._tensors: list[Tensor] = []  # which own the memory of `_words`
        self._words: list[Word] = []
        self._counter_addresses: list[int] = []
        self.watch_containers(compat.GLOBAL_MODULE_HOOK_DICTS)

    def watch_containers(self, containers: Iterable[Any]) -> None:
        for container in containers:
            self._snapshots.setdefault(id(container), take_snapshot(container))

    def watch_class(self, cls: type) -> None:
        # `vars` gives a read-only proxy, whose only referent is the class's own dict.
        self.watch_containers(gc.get_referents(vars(base))[0] for base in cls.__mro__[:-1])

    def add_reader(self, read: Callable[[], Any]) -> None:
        self.readers.append(read)
        self.expected.append(read())

    def watch_tensor(self, tensor: Tensor) -> None:
        """All but its numbers. A slice or a transpose that is assigned to `.data` may keep the address."""
        if (layout := get_layout()) and tensor.ndim <= MAX_INLINE_DIMENSIONS:
            self._tensors += [tensor, tensor.detach()]  # the latter, so that no storage's address is reused
            self._words += layout.read_metadata(tensor)
        elif tensor.layout is torch.strided:
            self.add_reader(lambda: (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad))

    def watch_version(self, tensor: Tensor) -> None:
        if layout := get_layout():
            self._tensors.append(tensor)
            self._words += layout.read_version(tensor)
        elif not tensor.is_inference():
            self.add_reader(lambda: compat.get_tensor_version(tensor))

    def _watch_parameter(self, parameter: Tensor) -> None:
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: None).remove()  # creates the dict of its hooks
            self.watch_containers([compat.get_tensor_hooks(parameter)])
        self.watch_tensor(parameter)
        # Each check increments its version, so that a pending backward pass raises, as it must.
        if (layout := get_layout()) is None:
            self.unwatched_parameters.append(parameter)
        elif not parameter.is_inference():
            *pointers, (counter_address, _) = layout.read_version(parameter)
            self._words += pointers
            self._counter_addresses.append(counter_address)

    def watch_head(self, head: nn.Module) -> None:
        for parameter in head.parameters():
            self._watch_parameter(parameter)
        for buffer in head.buffers():
            self.watch_tensor(buffer)
        for module in head.modules():
            getters = compat.get_parameter_dict, compat.get_buffer_dict, compat.get_submodule_dict
            self.watch_containers([vars(module), *(get(module) for get in getters)])
            self.watch_containers(compat.get_hook_dicts(module))
            self.watch_class(type(module))
            if not self.is_known_module(module):
                self._watch_user_module(module)

    def watch_constants(self, constants: list[Tensor], head: nn.Module) -> None:
        """These tensors were copied into a program, so an edit in place matters too."""
        user_modules = [module for module in head.modules() if not self.is_known_module(module)]
        user_buffers = {id(b) for module in user_modules for b in compat.get_buffer_dict(module).values()}
        for constant in constants:
            if id(constant) in user_buffers:
                self._watch_value(constant)
            else:
                self.watch_version(constant)

    def _watch_user_module(self, module: nn.Module) -> None:
        for name in vars(module).keys() - MODULE_ATTRIBUTES:
            self._watch_value(vars(module)[name])
        for read in create_readers(list_class_functions(type(module))):
            self.add_reader(lambda read=read: _get_identity(read()))  # type: ignore[misc]
            self._watch_value(read())
        for base in type(module).__mro__:
            if not base.__module__.startswith(("torch.", "rl_torch.", "builtins")):
                for name, value in vars(base).items():
                    if not name.startswith("__"):
                        self._watch_value(value, 1)

    def _watch_value(self, value: Any, depth: int = 0) -> None:
        if id(value) in self._seen or depth > 3 or inspect.ismodule(value) or isinstance(value, nn.Module):
            return
        self._seen.add(id(value))
        items: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self.add_reader(lambda: value.detach().numpy().tobytes())
        elif isinstance(value, np.ndarray):
            self.add_reader(value.tobytes)
        elif isinstance(value, dict | list):
            self.watch_containers([value])
            items = value.values() if isinstance(value, dict) else value
        elif isinstance(value, set | tuple):
            self.add_reader(lambda: list(map(_get_identity, value)))
            items = value
        elif isinstance(value, type):
            self.watch_class(value)
        elif hasattr(value, "__dict__") and not callable(value):
            items = [vars(value)]
        for item in items:
            self._watch_value(item, depth + 1)

    def create_container_watch(self) -> ContainerWatch:
        return ContainerWatch(list(self._snapshots.values()), self._words, self._counter_addresses)

    def has_reading_changed(self) -> bool:
        return list(map(operator.call, self.readers)) != self.expected


def _get_identity(value: Any) -> Any:
    return value if type(value) in (int, float, str) else id(value)
