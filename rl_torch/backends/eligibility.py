"""What the compiled engine may take. This is decided without importing numba."""

import inspect
import os
from typing import Any

import torch
from torch import nn

from rl_torch.backends.estimator import Estimator, head_has_hooks, optimizer_has_hooks
from rl_torch.core.structs import is_builtin
from rl_torch.heads.statistics import find_moments
from rl_torch.optim import TraceOptimizer

KNOWN_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Unflatten),
    *(nn.Linear, nn.Conv2d, nn.Embedding, nn.LayerNorm),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardtanh, nn.Tanh, nn.Sigmoid),
    *(nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
}
FORWARD_METHODS = ("__call__", "forward", "estimate", "active", "scale_inputs", "split_inputs")
TORCH_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
UNSUPPORTED_OPTIONS = ("dampening", "amsgrad", "capturable", "differentiable")


def list_replaced_functions(instance: Any) -> list[str]:
    callables = [name for name, value in vars(instance).items() if callable(value)]
    return [name for name in callables if inspect.isfunction(getattr(type(instance), name, None))]


def runs_user_code(instance: Any) -> bool:
    """Whether a method, policy or optimizer is a subclass, or has had one of its functions replaced."""
    cls = type(instance)
    members = [member for base in cls.__mro__ if is_builtin(base) for member in vars(base).values()]
    replaced_names = list_replaced_functions(instance)
    if isinstance(instance, TraceOptimizer):  # torch and its schedulers wrap `step`
        return not is_builtin(cls) or not is_builtin(cls.update) or "update" in replaced_names
    return bool(replaced_names) or not all(map(is_builtin, [cls, *filter(inspect.isfunction, members)]))


def is_known_module(module: nn.Module) -> bool:
    cls = type(module)
    if any(name in vars(module) for name in FORWARD_METHODS):
        return False
    if cls in KNOWN_LAYERS:
        return True
    functions = [getattr(cls, name) for name in FORWARD_METHODS[1:] if hasattr(cls, name)]
    return cls.__call__ is nn.Module.__call__ and all(map(is_builtin, functions))


def find_unsupported_reason(estimator: Estimator, is_required: bool) -> str | None:
    """Why this head and optimizer cannot be compiled. A user's code compiles if `is_required`."""
    head, optimizer = estimator.head, estimator.optimizer
    parameters = list(head.parameters())
    if os.environ.get("NUMBA_DISABLE_JIT", "").strip().strip("0"):
        return "NUMBA_DISABLE_JIT is set"
    if not all(p.is_cpu and p.layout is torch.strided and p.is_contiguous() for p in parameters):
        return "a parameter is not a contiguous tensor on the CPU"
    if {p.dtype for p in parameters} not in ({torch.float32}, {torch.float64}):
        return "the parameters are not all float32 or all float64"
    if head_has_hooks(head):
        return "the head has hooks"
    if not is_required and (unknown := [module for module in head.modules() if not is_known_module(module)]):
        return f'{type(unknown[0]).__name__} is not a known layer (engine="compiled" traces it, if it can)'
    if any(len(find_moments(head, name)) > 1 for name in ("observation_moments", "return_moments")):
        return "several parts of the head have normalize or scale_rewards"
    if not estimator.normalizes_raw_observations():
        return "a part of the head has normalize, and its input is not the observation"
    name = type(optimizer).__name__
    if optimizer_has_hooks(optimizer):
        return "the optimizer has hooks"
    if isinstance(optimizer, TraceOptimizer):
        if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(TraceOptimizer.step):
            return f"{name} overrides step"
        if not is_required and runs_user_code(optimizer):
            return f'{name} is your own optimizer (engine="compiled" compiles it, if it can)'
    elif type(optimizer) not in TORCH_OPTIMIZERS:
        return f"the optimizer {name} has no kernel"
    return find_unsupported_option(optimizer)


def find_unsupported_option(optimizer: torch.optim.Optimizer) -> str | None:
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        if options := [option for option in UNSUPPORTED_OPTIONS if group.get(option)]:
            return f"{name} with {options[0]} has no kernel"
        if any(isinstance(value, torch.Tensor) for value in (group["lr"], *group.get("betas", ()))):
            return f"a setting of {name} is a tensor"
    return None
