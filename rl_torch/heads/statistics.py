"""Finds the running statistics that learning updates, at any depth of a head."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_torch.core.compat.torch import get_submodule_dict
from rl_torch.heads.moments import RunningMoments
from rl_torch.heads.side_effects import preserve_buffers_and_rng


class TrackedMoments(NamedTuple):
    module: RunningMoments
    remainders: Tensor  # of its mean and its variance

    def update(self, batch: Tensor) -> None:
        self.module.update(batch, self.remainders)


def find_moments(head: nn.Module, attribute: str) -> dict[str, RunningMoments]:
    """Each submodule named `attribute`, by path. Those of a frozen module are omitted, since it is fixed."""
    paths: dict[RunningMoments, str] = {}
    for name, module in head.named_modules():
        if not isinstance(moments := get_submodule_dict(module).get(attribute), RunningMoments):
            continue
        if module is head or any(parameter.requires_grad for parameter in module.parameters()):
            paths.setdefault(moments, f"{name}.{attribute}".lstrip("."))
    return {name: moments for moments, name in paths.items()}


def capture_inputs(head: nn.Module, batch: Any, modules: list[RunningMoments]) -> list[Tensor | None]:
    """What each of `modules` first receives in `head(batch)`, or None if it is not called."""
    captured: dict[nn.Module, Tensor] = {}

    def capture_input(module: nn.Module, inputs: tuple[Tensor]) -> None:
        captured.setdefault(module, inputs[0].reshape(-1, inputs[0].shape[-1]))

    with contextlib.ExitStack() as hooks, preserve_buffers_and_rng(head), torch.no_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(capture_input))
        head(batch)
    return [captured.get(module) for module in modules]
