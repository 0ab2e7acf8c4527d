"""The operations in plain PyTorch: any module, any optimizer, any device. This is the reference."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.backends.estimator import Estimator, is_plain_sgd
from rl_torch.core.compat import torch as compat
from rl_torch.core.ops import DIFFERENT_HEADS, Ops
from rl_torch.core.structs import FloatArray, is_builtin
from rl_torch.heads.moments import RunningMoments
from rl_torch.heads.statistics import capture_inputs
from rl_torch.optim import TraceOptimizer


def _extend_fingerprint(fingerprint: list[Any], module: nn.Module) -> list[Any]:
    """It changes when a parameter is replaced or frozen. Several times faster than `parameters()`."""
    for p in compat.get_parameter_dict(module).values():
        if p is not None:
            fingerprint += id(p), p.requires_grad
    for child in compat.get_submodule_dict(module).values():
        if child is not None and (compat.get_parameter_dict(child) or compat.get_submodule_dict(child)):
            _extend_fingerprint(fingerprint, child)
        elif type(child) is RunningMoments:
            fingerprint.append(child)
    return fingerprint


def sum_scalars(terms: Iterable[Tensor]) -> float:
    """Adds up on the device, and so waits for it once."""
    return torch.stack(list(terms)).sum().item()


class WeightView:
    """The `p` of a per-weight rule, over one parameter. Assignments take effect in `write_back`."""

    def __init__(self, tensors: dict[str, Any], is_trusted: bool) -> None:
        vars(self).update(_tensors=tensors, _assigned={}, _is_trusted=is_trusted)

    def _resolve_name(self, name: str) -> str:
        names = list(self._tensors)
        name = names[5] if name == "m" and name not in names and len(names) > 5 else name
        if name not in names:
            raise ValueError(f"The optimizer's buffers must list {name!r} to use it.")
        return name

    def __getattr__(self, name: str) -> Any:
        value = self._assigned.get(name := self._resolve_name(name), self._tensors[name])
        # A copy, so that `p.m += 1` leaves an earlier `old = p.m` as it was, as in compiled code.
        return value if self._is_trusted or not isinstance(value, Tensor) else value.clone()

    def __setattr__(self, name: str, value: Any) -> None:
        tensor = self._tensors[name := self._resolve_name(name)]
        self._assigned[name] = torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)

    def write_back(self) -> None:
        for name, value in self._assigned.items():
            if value is not self._tensors[name]:
                self._tensors[name].copy_(value)


class TorchOps(Ops):
    optimizer: Any  # torch's own, too

    def __init__(self, estimator: Estimator) -> None:
        assert estimator.inputs is not None
        estimator.configure_ops(self)
        self.estimator, self.head, self.inputs = estimator, estimator.head, estimator.inputs
        self.optimizer, self.dtype_reference = estimator.optimizer, estimator.get_dtype_reference()
        trainable = estimator.get_trainable()
        self.parameters = [parameter for parameter, _ in trainable]
        self.parameter_ids = list(map(id, self.parameters))
        self.weights = [parameter.detach() for parameter in self.parameters]
        self.traces = [trace for _, trace in trainable]
        self.gradient: Sequence[Tensor] = ()
        self.corrections: list[Tensor] = []
        self.observation_statistics = estimator.get_statistics("observation_moments")
        self.return_statistics = estimator.get_statistics("return_moments")
        self.return_moments = self.return_statistics[0].module if self.return_statistics else None
        self.normalizes_raw_observations = estimator.normalizes_raw_observations()
        self.output_gradients: dict[Any, Tensor] = {}
        self.cached_values: tuple[bytes, FloatArray] | None = None
        self.optimizer_hooks = compat.get_hook_dicts(self.optimizer) + compat.GLOBAL_OPTIMIZER_HOOK_DICTS
        self.fingerprint = self._compute_fingerprint()

    def _compute_fingerprint(self) -> list[Any]:
        return _extend_fingerprint([is_plain_sgd(self.optimizer)], self.head)

    def is_stale(self) -> bool:
        has_moved = not all(map(Tensor.is_set_to, self.parameters, self.weights, strict=True))
        return has_moved or self._compute_fingerprint() != self.fingerprint

    def invalidate_values(self) -> None:
        self.cached_values = None

    open = invalidate_values

    def get_step_sizes(self) -> list[float]:
        first, *others = self.optimizer.param_groups
        if not others and list(map(id, first["params"])) == self.parameter_ids:
            return [float(first["lr"])] * len(self.parameters)
        groups = self.estimator.get_groups()
        return [float(groups[id(p)]["lr"]) if id(p) in groups else 0.0 for p in self.parameters]

    def get_buffers(self, parameter: Tensor) -> dict[str, Tensor]:
        names = self.estimator.get_buffer_names()
        return {name: self.estimator.get_buffer(parameter, name) for name in names}

    def get_latest_gradient(self) -> Sequence[Tensor]:
        return self.gradient or list(map(torch.zeros_like, self.weights))

    def _run_forward(self, obs: FloatArray) -> Tensor:
        output = self.head(self.inputs.create_batch(obs[None], self.dtype_reference))
        self.estimator.check_output_count(output.numel())
        return output

    def compute_gradient(self, obs: FloatArray, action: int) -> tuple[float, Sequence[Tensor]]:
        """Returns the estimate too."""
        if not torch.is_grad_enabled():  # people wrap their rollouts in no_grad
            with torch.inference_mode(False), torch.enable_grad():
                return TorchOps.compute_gradient(self, obs, action)
        output, gradient = self._run_forward(obs), ()
        value = output.item() if output.numel() == 1 else output.flatten().tolist()[action]
        self.divergence_detector.check_estimate(value)
        if output.requires_grad:
            seed = self._get_output_gradient(output, action)
            gradient = compat.compute_gradients(output, seed, self.parameters)  # type: ignore[assignment]
        return value, [
            torch.zeros_like(w) if g is None else g.to_dense() if g.is_sparse else g
            for w, g in itertools.zip_longest(self.weights, gradient)
        ]

    def _get_output_gradient(self, output: Tensor, action: int) -> Tensor:
        """The gradient of the estimate by the head's output. Indexing the output would cost more."""
        if (one_hot := self.output_gradients.get(key := (action, output.shape, output.dtype))) is None:
            one_hot = self.output_gradients[key] = torch.zeros_like(output).contiguous()
            one_hot.view(-1)[action] = 1
        return one_hot if self.return_moments is None else one_hot / self.return_moments.deviation

    def values(self, obs: FloatArray) -> FloatArray:
        # The policy and the target share one evaluation, which matters for heads with dropout.
        if self.cached_values is None or self.cached_values[0] != obs.tobytes():
            with torch.no_grad():
                outputs = self._run_forward(obs).reshape(-1).tolist()
            values = np.array(list(map(self.divergence_detector.check_estimate, outputs)))
            self.cached_values = obs.tobytes(), values
        return self.cached_values[1]

    def accumulate(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value, self.gradient = self.compute_gradient(obs, action)
        self.last_decay = decay
        for z, g in zip(self.traces, self.gradient, strict=True):
            torch.add(g if weight == 1 else weight * g, z, alpha=decay, out=z)
        return value

    def replace(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value, self.gradient = self.compute_gradient(obs, action)
        self.last_decay = decay
        for z, g in zip(self.traces, self.gradient, strict=True):
            z.mul_(decay).masked_fill_(g != 0, weight)
        return value

    def overlap(self, obs: FloatArray, action: int) -> float:
        terms = zip(self.get_step_sizes(), self.traces, self.compute_gradient(obs, action)[1], strict=True)
        return sum_scalars(lr * (z * g).sum() for lr, z, g in terms)

    def correct(self, obs: FloatArray, action: int, amount: float) -> None:
        terms = [amount / self.unit() * g for g in self.compute_gradient(obs, action)[1]]
        self.corrections = list(torch.foreach.add(self.corrections, terms)) if self.corrections else terms

    def apply(self, error: float) -> None:
        self.divergence_detector.check_finite(error)
        self.cached_values, error = None, error / self.unit()
        if isinstance(self.optimizer, TraceOptimizer):
            self.optimizer.step(ops=self, error=error)
        else:
            self.step_torch_optimizer(error)
            self.corrections = []

    def step_torch_optimizer(self, error: float) -> None:
        """It leaves any .grad of the user's own as it was."""
        optimizer = self.optimizer
        if is_plain_sgd(optimizer) and not (any(self.optimizer_hooks) or compat.is_step_replaced(optimizer)):
            self.move_weights(error)  # the same arithmetic, without building gradients
            return
        gradient: Any = torch.foreach.mul(self.traces, -error)
        if self.corrections:
            torch.foreach.add_(gradient, self.corrections, alpha=-1)
        if isinstance(optimizer, torch.optim.SparseAdam):
            gradient = [g.to_sparse() for g in gradient]
        gradients_by_id = dict(zip(self.parameter_ids, gradient, strict=True))
        previous = [(p, p.grad) for group in optimizer.param_groups for p in group["params"]]
        try:
            for parameter, _ in previous:
                parameter.grad = gradients_by_id.get(id(parameter))
            optimizer.step()
        finally:
            for parameter, grad in previous:
                parameter.grad = grad

    def clear(self) -> None:
        for z in self.traces:
            z.zero_()

    def copy_weights(self, source: Any) -> None:
        targets, sources = (ops.estimator.get_tensors() for ops in (self, source))
        if [(t.shape, t.dtype) for t in targets] != [(t.shape, t.dtype) for t in sources]:
            raise ValueError(DIFFERENT_HEADS)
        for target, tensor in zip(targets, sources, strict=True):
            target.detach().copy_(tensor.detach())
        self.invalidate_values()

    def features(self, obs: FloatArray, action: int) -> int:
        gradient = self.compute_gradient(obs, action)[1][0].reshape(-1).cpu().double().numpy()
        self.indices = np.flatnonzero(gradient)
        self.amounts = gradient[self.indices]
        return len(self.indices)

    def shift(self, indices: Any, amounts: FloatArray, count: int) -> None:
        self.divergence_detector.check_finite(amounts[:count].sum())
        self.invalidate_values()
        weight = self.weights[0]
        index = torch.from_numpy(indices[:count]).to(weight.device)
        weight.view(-1).index_add_(0, index, torch.from_numpy(amounts[:count]).to(weight))

    def sum_weight_terms(self, rule: Callable[..., Any], *arguments: float) -> tuple[float, float]:
        sums: list[Tensor] = []
        step_sizes, gradient = self.get_step_sizes(), self.get_latest_gradient()
        for k, parameter in enumerate(self.parameters):
            tensors = {"w": self.weights[k], "z": self.traces[k], "g": gradient[k], "lr": step_sizes[k]}
            tensors["correction"] = self.corrections[k] if self.corrections else 0.0
            view = WeightView(tensors | self.get_buffers(parameter), is_builtin(rule))
            result = rule(view, *arguments)
            view.write_back()
            if result is not None:
                terms = result if isinstance(result, tuple) else (result,)
                sums.append(torch.stack([torch.as_tensor(term).expand_as(parameter).sum() for term in terms]))
        totals = [*(torch.stack(sums).sum(0).tolist() if sums else []), 0.0, 0.0]
        return totals[0], totals[1]

    def move_weights(self, amount: float) -> None:
        step_sizes = self.get_step_sizes()
        if len(set(step_sizes)) == 1:
            compat.add_each_in_place(self.weights, self.traces, alpha=step_sizes[0] * amount)
        else:
            for w, z, lr in zip(self.weights, self.traces, step_sizes, strict=True):
                w.add_(z, alpha=lr * amount)
        for w, correction, lr in zip(self.weights, self.corrections, step_sizes, strict=False):
            w.add_(correction, alpha=lr)
        self.corrections = []

    move = move_weights

    def trace_size(self) -> float:
        terms = zip(self.get_step_sizes(), self.traces, strict=True)
        return sum_scalars(lr * z.abs().sum() for lr, z in terms)

    def track_observations(self, rows: FloatArray) -> None:
        batches: list[Any] = [torch.from_numpy(rows)] * len(self.observation_statistics)
        if not self.normalizes_raw_observations:
            modules = [statistics.module for statistics in self.observation_statistics]
            batches = capture_inputs(self.head, self.inputs.create_batch(rows, self.dtype_reference), modules)
        for statistics, batch in zip(self.observation_statistics, batches, strict=True):
            if batch is not None:
                statistics.update(batch)
        self.invalidate_values()

    def track_returns(self, returns: Sequence[float]) -> None:
        for statistics in self.return_statistics:
            statistics.update(torch.tensor(returns, dtype=torch.float64)[:, None])
        self.invalidate_values()

    def track_observation(self, obs: FloatArray) -> None:
        if self.observation_statistics:
            self.track_observations(obs[None])

    def track_return(self, discounted_return: float) -> None:
        if self.return_statistics:
            self.track_returns([discounted_return])

    def unit(self) -> float:
        return 1.0 if self.return_moments is None else self.return_moments.deviation.item()
