"""Kernels for torch's SGD and Adam, which work on those optimizers' own state."""

import math
from typing import Any

import torch

from rl_torch.backends.estimator import Estimator, is_plain_sgd
from rl_torch.backends.kernels.parameters import Parameters
from rl_torch.compiler.guards.memory import Aliases
from rl_torch.compiler.kernel import Kernel
from rl_torch.compiler.simd import SIMD_WIDTH, cast_pointer, load, sqrt, store
from rl_torch.compiler.weight_view import flush_to_zero
from rl_torch.core.ops import Ops, PlainSGD
from rl_torch.core.structs import Struct

type Tensors = list[torch.nn.Parameter]


class TorchRules(Struct):
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.step_dtype_reference = parameters, torch.zeros(1, dtype=torch.float32).numpy()

    def step_sgd(self, error: float) -> None:
        parameters = self.parameters
        for p in parameters.table:
            w, velocity, n = parameters.get_pointer(p.w), parameters.get_pointer(p.first), p.size
            for i in range(0, n if p.is_stepped else 0, SIMD_WIDTH):
                step = p.sign * parameters.take_direction(p, i, error) + p.weight_decay * load(w, i, n)
                if p.momentum != 0:
                    new_velocity = flush_to_zero(p.momentum * load(velocity, i, n) + step)
                    store(velocity, i, n, new_velocity)
                    step = step + p.momentum * new_velocity if p.nesterov else new_velocity
                store(w, i, n, flush_to_zero(load(w, i, n) - p.lr * step))
        parameters.has_corrections = False

    def step_adam(self, error: float) -> None:
        parameters = self.parameters
        for p in parameters.table:
            if not p.is_stepped:
                continue
            cast_pointer(p.step, self.step_dtype_reference)[0] += 1
            steps = float(cast_pointer(p.step, self.step_dtype_reference)[0])
            mean_bias, square_bias = 1 - p.momentum**steps, 1 - p.beta2**steps
            step_size, unbiasing = p.lr / mean_bias, 1 / math.sqrt(square_bias)
            beta1, beta2 = p.momentum, p.beta2
            shrink, penalty = (1 - p.lr * p.weight_decay, 0.0) if p.decoupled else (1.0, p.weight_decay)
            means, squares = parameters.get_pointer(p.first), parameters.get_pointer(p.second)
            w, n, sign, eps = parameters.get_pointer(p.w), p.size, p.sign, p.eps
            for i in range(0, n, SIMD_WIDTH):
                gradient = sign * parameters.take_direction(p, i, error) + penalty * load(w, i, n)
                mean = flush_to_zero(beta1 * load(means, i, n) + (1 - beta1) * gradient)
                square = flush_to_zero(beta2 * load(squares, i, n) + (1 - beta2) * gradient * gradient)
                store(means, i, n, mean)
                store(squares, i, n, square)
                store(w, i, n, shrink * load(w, i, n) - step_size * mean / (sqrt(square) * unbiasing + eps))
        parameters.has_corrections = False


class TorchOptimizer(Struct):
    """Calls its rule through a pointer, so that a method compiles once for all of them."""

    def __init__(self, parameters: Parameters, rule: str) -> None:
        self.rule = Kernel(TorchRules(parameters), rule)

    def update(self, ops: Ops, error: float) -> None:
        self.rule(error)


def attach_optimizer(estimator: Estimator, tensors: Tensors, parameters: Parameters, aliases: Aliases) -> Any:
    """The struct that steps the optimizer. Fills the table with the addresses of its state."""
    optimizer, groups = estimator.optimizer, estimator.get_groups()
    is_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    for row, tensor in zip(parameters.table, tensors, strict=True):
        names = []
        if is_adam and id(tensor) in groups:
            names = ["exp_avg", "exp_avg_sq"]
            step = optimizer.state[tensor].get("step", 0.0)
            step = optimizer.state[tensor]["step"] = torch.as_tensor(step, dtype=torch.float32, device="cpu")
            row["step"] = aliases.get(step).data_ptr()
        elif groups.get(id(tensor), {}).get("momentum"):
            names = ["momentum_buffer"]
        for column, name in zip(("first", "second"), names, strict=False):
            row[column] = aliases.get(estimator.get_buffer(tensor, name)).data_ptr()
    if isinstance(optimizer, Struct):
        return optimizer
    rule = "step_adam" if is_adam else "step_sgd"
    return PlainSGD() if is_plain_sgd(optimizer) else TorchOptimizer(parameters, rule)


def read_settings(estimator: Estimator, tensors: Tensors, parameters: Parameters, stepper: Any) -> bool:
    """Copies each group's settings into the table. False if they call for other kernels or state."""
    groups, table = estimator.get_groups(), parameters.table
    settings = [groups.get(id(tensor), {}) for tensor in tensors]
    table["lr"] = [group.get("lr", 0.0) for group in settings]
    parameters.is_size_known = False
    if not isinstance(stepper, TorchOptimizer):
        return stepper is estimator.optimizer or is_plain_sgd(estimator.optimizer)
    is_adamw = isinstance(estimator.optimizer, torch.optim.AdamW)
    for row, group in zip(table, settings, strict=True):
        momentum, beta2 = group.get("betas", (group.get("momentum", 0.0), 0.0))
        if (momentum or "betas" in group) and not row["first"]:
            return False
        row["is_stepped"], row["sign"] = bool(group), 1.0 if group.get("maximize") else -1.0
        row["momentum"], row["beta2"], row["eps"] = momentum, beta2, group.get("eps", 0.0)
        row["weight_decay"], row["nesterov"] = group.get("weight_decay", 0.0), group.get("nesterov", False)
        row["decoupled"] = group.get("decoupled_weight_decay", is_adamw)
    return True
