"""A head, its optimizer and its traces: the state that both engines work on."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_torch.core.compat import torch as compat
from rl_torch.core.compensated import create_remainder
from rl_torch.core.ops import DivergenceDetector, Ops
from rl_torch.core.spaces import Layout
from rl_torch.core.structs import FloatArray
from rl_torch.core.weight_rules import REMAINDERS
from rl_torch.heads.inputs import InputFormat, find_input_format, list_input_formats
from rl_torch.heads.linear import has_binary_features
from rl_torch.heads.recurrence import check_not_recurrent, perturb_observation
from rl_torch.heads.side_effects import preserve_attributes
from rl_torch.heads.statistics import TrackedMoments, capture_inputs, find_moments
from rl_torch.optim import SampleAverage, TraceOptimizer

SGD_OPTIONS = ("momentum", "weight_decay", "maximize")


def is_plain_sgd(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return type(optimizer) is torch.optim.SGD and not any(group[o] for group in groups for o in SGD_OPTIONS)


def optimizer_has_hooks(optimizer: Optimizer) -> bool:
    hook_dicts = compat.get_hook_dicts(optimizer) + compat.GLOBAL_OPTIMIZER_HOOK_DICTS
    return compat.is_step_replaced(optimizer) or any(hook_dicts)


def head_has_hooks(head: nn.Module) -> bool:
    return (
        any(compat.GLOBAL_MODULE_HOOK_DICTS)
        or any(any(compat.get_hook_dicts(module)) for module in head.modules())
        or any(map(compat.get_tensor_hooks, head.parameters()))
    )


class Estimator:
    def __init__(self, name: str, head: nn.Module, optimizer: Any, detector: DivergenceDetector) -> None:
        if not isinstance(head, nn.Module):
            raise TypeError(f"head must be an nn.Module, got {type(head).__name__}.")
        if not isinstance(optimizer, Optimizer):
            expected = "a torch optimizer over the head's parameters"
            raise TypeError(f"optimizer must be {expected}, got {optimizer!r}.")
        self.name, self.head, self.optimizer, self.divergence_detector = name, head, optimizer, detector
        if not self.get_groups().keys() & set(map(id, head.parameters())):
            raise ValueError(
                "The optimizer holds none of the head's parameters, so nothing would be learned."
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                "LBFGS re-evaluates a loss, and a semi-gradient update is not the gradient of one."
            )
        if isinstance(optimizer, SampleAverage) and not has_binary_features(head):
            raise ValueError("SampleAverage counts visits, so it needs a LinearValue over binary features.")
        self.inputs: InputFormat | None = None
        self.n_outputs, self.gives_state_values = 0, False
        self.deferred: dict[str, Any] | None = None  # the exact state of ops that defer work, between builds
        self._traces: dict[str, Tensor] = {}
        self._remainders: dict[str, Tensor] = {}  # of the head's statistics, by the name of their module
        self.instance_count = 1
        self.optimizer_rows: list[dict[str, Any]] = []  # each instance's working numbers
        self.get_traces()

    def set_instance_count(self, count: int) -> None:
        """Each instance starts with zero traces, and with the optimizer's current working numbers."""
        if count != self.instance_count:
            self.instance_count, self.deferred, self._traces = count, None, {}
        fields = getattr(self.optimizer, "declared_fields", {})
        row = {name: getattr(self.optimizer, name) for name, field in fields.items() if not field.is_setting}
        self.optimizer_rows = [dict(row) for _ in range(count if count > 1 else 0)]

    def get_traces(self) -> dict[str, Tensor]:
        """One buffer per parameter, in that parameter's shape and type, after any instance axis."""
        traces, parameters = {}, dict(self.head.named_parameters())
        axis = (self.instance_count,) if self.instance_count > 1 else ()
        dtypes = [parameter.dtype for parameter in parameters.values()]
        with torch.inference_mode(False):
            for name, parameter in parameters.items():
                trace = self._traces.get(name)
                if trace is None or trace.shape != (*axis, *parameter.shape):
                    trace = parameter.detach().new_zeros((*axis, *parameter.shape))
                dtype = functools.reduce(torch.promote_types, dtypes) if axis else parameter.dtype
                traces[name] = trace.to(parameter.device, dtype)
        self._traces = traces
        return traces

    @torch.inference_mode(False)
    def flatten_traces(self) -> Tensor:
        """Makes the trainable parameters' traces views of one matrix, with a row for each instance."""
        names = [name for name, parameter in self.head.named_parameters() if parameter.requires_grad]
        traces = self.get_traces()
        columns = [traces[name].reshape(self.instance_count, -1) for name in names]
        matrix = torch.cat([self.get_dtype_reference().new_zeros(self.instance_count, 0), *columns], 1)
        for name, block in zip(names, matrix.split([c.shape[1] for c in columns], 1), strict=True):
            traces[name] = block.view(traces[name].shape)
        return matrix

    def get_trainable(self) -> list[tuple[nn.Parameter, Tensor]]:
        traces = self.get_traces()
        return [(p, traces[name]) for name, p in self.head.named_parameters() if p.requires_grad]

    def configure_ops(self, ops: Ops) -> None:
        """Sets the attributes that every backend's ops have."""
        ops.divergence_detector, ops.is_binary = self.divergence_detector, has_binary_features(self.head)
        ops.normalizes = bool(find_moments(self.head, "observation_moments"))
        ops.scales_rewards = bool(find_moments(self.head, "return_moments"))
        ops.has_buffers = bool(self.get_buffer_names())
        ops.has_remainders = set(REMAINDERS) <= set(self.get_buffer_names())

    def get_tensors(self) -> list[Tensor]:
        """What `copy_weights` copies: the head's parameters and buffers."""
        return [*self.head.parameters(), *self.head.buffers()]

    def get_groups(self) -> dict[int, dict[str, Any]]:
        """Each parameter's group, by the parameter's id."""
        return {id(p): group for group in self.optimizer.param_groups for p in group["params"]}

    def get_buffer(self, parameter: Tensor, name: str) -> Tensor:
        """A parameter-shaped buffer in the optimizer's state, which starts at zero."""
        state = self.optimizer.state[parameter]
        # Half precision is too coarse for what rounding drops.
        dtype = torch.promote_types(parameter.dtype, torch.float32) if name in REMAINDERS else parameter.dtype
        if state.get(name) is None:
            state[name] = parameter.detach().new_zeros(parameter.shape, dtype=dtype)
        if (shape := state[name].shape) != (expected := parameter.shape):
            raise ValueError(f"The optimizer's {name} has shape {shape}, but its parameter has {expected}.")
        state[name] = state[name].to(parameter.device, dtype).contiguous()
        return state[name]

    def get_statistics(self, attribute: str) -> list[TrackedMoments]:
        """Those that the head's modules hold as "observation_moments" or as "return_moments"."""
        statistics = []
        with torch.inference_mode(False):
            for name, module in find_moments(self.head, attribute).items():
                zeros = create_remainder(module.mean.expand(2, -1))
                previous = self._remainders.get(name, zeros)
                self._remainders[name] = previous.to(zeros) if previous.shape == zeros.shape else zeros
                statistics.append(TrackedMoments(module, self._remainders[name]))
        return statistics

    def normalizes_raw_observations(self) -> bool:
        """Whether each normalizing module receives the observation itself, and no layer's output."""
        modules = find_moments(self.head, "observation_moments")
        if self.inputs is None or modules.keys() <= {"observation_moments"}:
            return True
        reference, obs = self.get_dtype_reference(), perturb_observation(self.inputs)
        expected = torch.from_numpy(obs[None]).to(reference.dtype)
        batch = self.inputs.create_batch(obs[None], reference)
        received = capture_inputs(self.head, batch, list(modules.values()))
        return all(x is not None and x.cpu().to(reference.dtype).equal(expected) for x in received)

    def get_buffer_names(self) -> tuple[str, ...]:
        return tuple(self.optimizer.buffers) if isinstance(self.optimizer, TraceOptimizer) else ()

    def get_dtype_reference(self) -> Tensor:
        """A tensor with the float type and device of the head's inputs."""
        return next(p for p in self.head.parameters() if p.is_floating_point()).detach()

    def infer_inputs(self, layout: Layout) -> tuple[InputFormat, Tensor]:
        head, reference = self.head, self.get_dtype_reference()
        with preserve_attributes(head):
            inputs, output = find_input_format(head, list_input_formats(head, layout), layout.flat, reference)
        check_not_recurrent(head, inputs, reference)
        return inputs, output

    def check_output_count(self, count: int) -> None:
        if count != self.n_outputs:
            raise ValueError(
                f"The head now gives {count} values, but the method began with {self.n_outputs}. "
                "Make a new method for it."
            )

    def check_observation(self, obs: FloatArray) -> None:
        assert self.inputs is not None
        find_input_format(self.head, [self.inputs], obs, self.get_dtype_reference())

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "head": self.head.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "traces": {name: trace.contiguous() for name, trace in self.get_traces().items()},
            "optimizer_rows": self.optimizer_rows[1:],
            "remainders": self._remainders,
        }
        for group in state["optimizer"]["param_groups"]:  # a step size from np.logspace would not load
            group.update({key: value.item() for key, value in group.items() if isinstance(value, np.generic)})
        optimizer_class = type(self.optimizer).__name__
        return copy.deepcopy(state) | {"optimizer_class": optimizer_class, "deferred": self.deferred}

    def check_state(self, state: dict[str, Any]) -> None:
        """torch checks no shapes in an optimizer's state, and loads part of a head before it raises."""

        def get_shapes(tensors: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(getattr(tensor, "shape", ())) for name, tensor in tensors.items()}

        if (saved := get_shapes(state["head"])) != (own := get_shapes(self.head.state_dict())):
            raise ValueError(f"The saved head has shapes {saved}, and this one has {own}.")
        saved_groups, groups = state["optimizer"]["param_groups"], self.optimizer.param_groups
        if any(len(a["params"]) != len(b["params"]) for a, b in zip(saved_groups, groups, strict=False)):
            raise ValueError("The saved optimizer holds other parameters than this one.")
        if len(saved_groups) != len(groups):
            raise ValueError("The saved optimizer has other parameter groups than this one.")
        if state["optimizer_class"] != (name := type(self.optimizer).__name__):
            raise ValueError(f"The saved optimizer is {state['optimizer_class']}, not {name}.")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))  # or it would share the tensors
        for row, saved in zip(self.optimizer_rows[1:], state["optimizer_rows"], strict=False):
            row.update({name: saved[name] for name in row})
        for name, trace in self.get_traces().items():
            trace.copy_(state["traces"][name])
        self.deferred = state["deferred"]
        self._remainders = copy.deepcopy(state["remainders"])
