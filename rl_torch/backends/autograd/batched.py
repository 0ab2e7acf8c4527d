"""The torch operations for vector environments, which evaluate and differentiate the head in batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

from rl_torch.backends.autograd.dense import TorchOps
from rl_torch.backends.eligibility import is_known_module
from rl_torch.backends.estimator import Estimator
from rl_torch.backends.instances import AttributeTable, StagedOps, Staging
from rl_torch.core.compat import torch as compat
from rl_torch.core.structs import FloatArray
from rl_torch.heads.inputs import InputFormat


def _add_batch_axis(obs: Any) -> Any:
    return compat.map_leaves(lambda part: part[None], obs)


@torch.no_grad()
def evaluate(head: nn.Module, inputs: InputFormat, rows: FloatArray, dtype_reference: Tensor) -> FloatArray:
    """`(len(rows), n_outputs)`. A user's module might mix the rows of a batch, so it sees one at a time."""
    batch = inputs.create_batch(rows, dtype_reference)
    if len(rows) == 1 or all(map(is_known_module, head.modules())):
        outputs = head(batch)
    else:
        try:
            outputs = vmap(lambda obs: head(_add_batch_axis(obs)), randomness="different")(batch)
        except RuntimeError:  # it branches on its input, or has state
            outputs = torch.stack([head(inputs.create_batch(row[None], dtype_reference)) for row in rows])
    return outputs.reshape(len(rows), -1).cpu().double().numpy()


def _read_keys(keys: Sequence[bytes]) -> FloatArray:
    return np.frombuffer(bytearray().join(keys)).reshape(len(keys), -1)


class BatchedOps(StagedOps, TorchOps):
    """The instances announce their inputs. The first that needs a result computes it for all of them.

    An instance's traces are one flat row, so that each of its operations is one call to torch.
    """

    evaluates_in_batches = True

    def __init__(self, estimator: Estimator) -> None:
        flat_traces = estimator.flatten_traces()
        super().__init__(estimator)
        self.staging = Staging(estimator, AttributeTable)
        self.rows = flat_traces.unbind()
        self.row_views = list(zip(*(z.unbind() for z in self.traces), strict=True))
        self.sizes, self.staged = [w.numel() for w in self.weights], torch.zeros_like(self.rows[0])
        self.flat_gradient, self.is_vectorizable = torch.zeros_like(self.staged), True
        self.observations: list[FloatArray] = []  # which wait to be added to the statistics
        self.returns: list[float] = []
        self.discard_announcements()
        self.select_traces(0)

    def select_traces(self, index: int) -> None:
        self.row, self.traces = self.rows[index], self.row_views[index] if self.row_views else []  # type: ignore[assignment]

    def _split_row(self, row: Tensor) -> list[Tensor]:
        parts = zip(row.split(self.sizes), self.weights, strict=True)
        return [part.view(w.shape).to(w.dtype) for part, w in parts]

    # Evaluation

    def discard_announcements(self) -> None:
        self.announced_obs: dict[bytes, None] = {}
        self.announced_next_obs: dict[bytes, None] = {}
        self.announced_gradients: dict[tuple[bytes, int], None] = {}
        self.invalidate_values()

    def announce_inputs(self, obs: FloatArray, action: int, next_obs: FloatArray) -> None:
        """The gradient at `obs` and `action`, and the values at both observations, may soon be needed."""
        key = obs.tobytes()
        self.announced_obs[key] = self.announced_next_obs[next_obs.tobytes()] = None
        self.announced_gradients[key, action] = None

    def invalidate_values(self) -> None:
        self.value_cache: dict[bytes, FloatArray] = {}
        self.gradient_cache: dict[tuple[bytes, int], tuple[float, Tensor]] = {}

    open = invalidate_values

    def values(self, obs: FloatArray) -> FloatArray:
        if (key := obs.tobytes()) not in self.value_cache:
            group = next((g for g in (self.announced_next_obs, self.announced_obs) if key in g), [key])
            keys = [other for other in group if other not in self.value_cache]
            values = evaluate(self.head, self.inputs, _read_keys(keys), self.dtype_reference)
            self.estimator.check_output_count(values.shape[1])
            self.divergence_detector.check_estimate(float(np.abs(values).max()))
            self.value_cache.update(zip(keys, values, strict=True))
        return self.value_cache[key]

    def _compute_flat_gradient(self, obs: FloatArray, action: int) -> tuple[float, Tensor]:
        key, announced = (obs.tobytes(), action), self.announced_gradients
        is_batched = key in announced and len(announced) > 1 and self.is_vectorizable
        if is_batched and key not in self.gradient_cache:
            try:
                self._compute_gradients(list(announced))
            except RuntimeError:  # it branches on its input, or has state or sparse gradients
                self.is_vectorizable = False
        if key not in self.gradient_cache:
            value, gradient = super().compute_gradient(obs, action)
            self.gradient_cache[key] = value, torch.cat([self.staged[:0], *(g.reshape(-1) for g in gradient)])
        return self.gradient_cache[key]

    def _compute_gradients(self, keys: list[tuple[bytes, int]]) -> None:
        names = [name for name, parameter in self.head.named_parameters() if parameter.requires_grad]

        def compute_estimate(weights: list[Tensor], obs: Any, action: Tensor) -> Tensor:
            named_weights = dict(zip(names, weights, strict=True))
            outputs = functional_call(self.head, named_weights, (_add_batch_axis(obs),)).reshape(-1)
            return (outputs.gather(0, action) if self.estimator.n_outputs > 1 else outputs)[0]

        observations, actions = zip(*keys, strict=True)
        batch = self.inputs.create_batch(_read_keys(observations), self.dtype_reference)
        indices = torch.tensor(actions)[:, None].to(self.dtype_reference.device, non_blocking=True)
        per_sample = vmap(grad_and_value(compute_estimate), in_dims=(None, 0, 0), randomness="different")
        gradients, values = per_sample(self.weights, batch, indices)
        rows = torch.cat([g.reshape(len(keys), -1) for g in gradients], 1)
        if self.return_moments is not None:
            rows /= self.return_moments.deviation
        estimates = map(self.divergence_detector.check_estimate, values.tolist())
        self.gradient_cache.update(zip(keys, zip(estimates, rows.unbind(), strict=True), strict=True))

    def compute_gradient(self, obs: FloatArray, action: int) -> tuple[float, Sequence[Tensor]]:
        value, gradient = self._compute_flat_gradient(obs, action)
        return value, self._split_row(gradient)

    def get_latest_gradient(self) -> Sequence[Tensor]:
        return self._split_row(self.flat_gradient)

    # Traces and updates

    def accumulate(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        value, g = self._compute_flat_gradient(obs, action)
        self.last_decay, self.flat_gradient = decay, g
        torch.add(g if weight == 1 else weight * g, self.row, alpha=decay, out=self.row)
        return value

    def replace(self, obs: FloatArray, action: int, decay: float, weight: float = 1.0) -> float:
        self.flat_gradient = self._compute_flat_gradient(obs, action)[1]
        return super().replace(obs, action, decay, weight)

    def correct(self, obs: FloatArray, action: int, amount: float) -> None:
        self.staged.add_(self._compute_flat_gradient(obs, action)[1], alpha=amount / self.unit())

    def clear(self) -> None:
        self.row.zero_()

    def trace_size(self) -> float:
        if len(step_sizes := set(self.get_step_sizes())) == 1:
            return step_sizes.pop() * self.row.abs().sum().item()
        return super().trace_size()

    def stage_trace(self, amount: float) -> None:
        self.staged.add_(self.row, alpha=amount)

    def scale_corrections(self, factor: float) -> None:
        self.corrections = self._split_row(self.staged * factor) if factor else []
        if not factor:
            self.staged.zero_()

    def step_trace_optimizer(self, error: float) -> None:
        self.optimizer.step(ops=self, error=error)

    def step_on_corrections(self) -> None:
        if self.staging.steps_per_instance:
            self.move_weights(0.0)
        else:
            self.step_torch_optimizer(0.0)

    def save_state(self) -> None:
        weights = self.weights if self.staging.isolates_weights else []
        buffers = [buffer for p in self.parameters for buffer in self.get_buffers(p).values()]
        self.state = [(tensor, tensor.clone(), torch.zeros_like(tensor)) for tensor in (*weights, *buffers)]

    def stage_state(self) -> None:
        for tensor, saved, change in self.state:
            change += tensor - saved
            tensor.copy_(saved)

    def commit_state(self, factor: float) -> None:
        for tensor, _, change in self.state:
            tensor.add_(change, alpha=factor)

    def commit(self) -> None:
        super().commit()
        self.discard_announcements()

    # Statistics

    def track_observation(self, obs: FloatArray) -> None:
        if self.observation_statistics:
            self.observations.append(obs.copy())

    def track_return(self, discounted_return: float) -> None:
        if self.return_statistics:
            self.returns.append(discounted_return)

    def flush_statistics(self) -> None:
        if self.observations:
            self.track_observations(np.array(self.observations))
            self.observations.clear()
        if self.returns:
            self.track_returns(self.returns)
            self.returns.clear()
