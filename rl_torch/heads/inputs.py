"""Converts flat observations to a head's input."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.core.spaces import Layout, Part
from rl_torch.core.structs import FloatArray
from rl_torch.heads import ValueHead
from rl_torch.heads.linear import has_binary_features
from rl_torch.heads.side_effects import preserve_buffers_and_rng

MAX_BATCH_SIZE, MAX_BATCH_ENTRIES = 2**16, 2**22
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


class InputFormat(NamedTuple):
    """Whether a head takes observations nested or as one tensor, and integers as int64 or as floats."""

    layout: Layout
    nested: bool
    integer_types: tuple[str, ...]  # the types of observation that become int64

    def create_batch(self, rows: FloatArray, dtype_reference: Tensor) -> Any:
        """A head's input from flat `rows`, with the device and the float dtype of `dtype_reference`."""

        def convert_part(array: FloatArray, part: Part) -> Tensor:
            dtype = torch.int64 if part.dtype in self.integer_types else dtype_reference.dtype
            tensor = torch.from_numpy(array.astype(NUMPY_TYPES.get(dtype, np.float32)))
            is_converted = dtype_reference.is_cpu and tensor.dtype is dtype
            return tensor if is_converted else tensor.to(dtype_reference.device, dtype)

        layout = self.layout
        if self.nested:
            return layout.unflatten(rows, convert_part)
        part = Part(layout.shape, "int64" * layout.is_discrete) if layout.is_nested else layout.structure
        return convert_part(rows.reshape(len(rows), *layout.shape), part)


INDEX_DTYPES = ("int64", "int32")
INTEGER_DTYPES = (*INDEX_DTYPES, "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool")


def list_input_formats(head: nn.Module, layout: Layout) -> list[InputFormat]:
    """The most likely format first: an Embedding needs int64, and a Linear layer or an image floats."""
    nestings = [False]
    if layout.is_nested:
        nestings.insert(1 if type(head).forward is ValueHead.forward else 0, True)
    dtypes = INDEX_DTYPES, (), INTEGER_DTYPES
    return [InputFormat(layout, nested, integer_types) for nested in nestings for integer_types in dtypes]


def choose_batch_size(head: nn.Module) -> int:
    """How many observations to evaluate at once. A batch of dense one-hot rows is quadratic in the states."""
    if has_binary_features(head):
        return MAX_BATCH_SIZE
    widths = [int(getattr(module, "n_features", 1)) for module in head.modules()]
    widths += [size for parameter in head.parameters() for size in parameter.shape]
    return max(1, min(MAX_BATCH_SIZE, MAX_BATCH_ENTRIES // max(1, *widths)))


def _is_one_row(head: nn.Module, output: Any) -> bool:
    if type(head).forward is ValueHead.forward:
        return bool(output.shape == ((1, head.n_actions) if head.n_actions else (1,)))
    return isinstance(output, Tensor) and (output.ndim < 2 or (output.ndim == 2 and len(output) == 1))


def find_input_format(
    head: nn.Module, formats: list[InputFormat], obs: FloatArray, dtype_reference: Tensor
) -> tuple[InputFormat, Tensor]:
    """The first of `formats` that `head` accepts, and its output for `obs`."""
    errors = []
    for inputs in formats:
        try:
            with preserve_buffers_and_rng(head), torch.no_grad():
                output = head(inputs.create_batch(obs[None], dtype_reference))
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
            errors.append(error)
            continue
        if not _is_one_row(head, output):
            actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            batch = f"a batch of one observation of shape {inputs.layout.shape}"
            result = f"for {batch}, {type(head).__name__} returned {actual}"
            raise ValueError(f"A head must return (batch,) or (batch, n_actions), but {result}.")
        return inputs, output
    cause = next((error for error in errors if "dtype" not in str(error)), errors[0])
    name, shape = type(head).__name__, formats[0].layout.shape
    raise ValueError(f"{name} cannot take this observation of shape {shape}: {cause}") from cause
