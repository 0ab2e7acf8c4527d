"""Detects a head whose output depends on the observations of its earlier calls."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_torch.core.structs import FloatArray
from rl_torch.heads import side_effects
from rl_torch.heads.inputs import InputFormat
from rl_torch.heads.side_effects import get_user_modules, preserve_buffers_and_rng, preserve_tensors

RECURRENT_HEAD = (
    "{name} keeps state between calls: its output for one observation depends on the observations before it. "
    "Recurrent heads are not supported, since a head is called several times a step and out of order. Put "
    "the memory in the observation, with a wrapper such as gym.wrappers.FrameStackObservation."
)


def _evaluate_sequence(head: nn.Module, batches: list[Any]) -> list[Tensor]:
    """The output for the last batch, and its gradient, which shows a state that zero weights would hide."""
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    user_buffers = {id(buffer) for module in get_user_modules(head) for buffer in module.buffers(False)}
    # These are not recurrent state, although spectral norm updates them in each call.
    library_buffers = [buffer for buffer in head.buffers() if id(buffer) not in user_buffers]
    with side_effects.preserve_attributes(head), preserve_buffers_and_rng(head), torch.inference_mode(False):
        with torch.no_grad(), preserve_tensors(library_buffers), torch.random.fork_rng(devices=[]):
            for batch in batches[:-1]:
                head(batch)
        with torch.enable_grad():
            output = head(batches[-1])
            if parameters and output.requires_grad:
                # An in-place change to the state makes the gradient unavailable, and leaves the output.
                with contextlib.suppress(RuntimeError):
                    gradient = torch.autograd.grad(output.sum(), parameters, materialize_grads=True)
                    return [output.detach(), *(g.to_dense() for g in gradient)]
            return [output.detach()]


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(first, second, strict=False))


def perturb_observation(inputs: InputFormat) -> FloatArray:
    """A valid observation near the layout's example, with no special value among its floats."""
    layout = inputs.layout
    return layout.flat + layout.is_float * np.random.default_rng(0).uniform(0, 0.1, layout.size)


def check_not_recurrent(head: nn.Module, inputs: InputFormat, dtype_reference: Tensor) -> None:
    if not get_user_modules(head):
        return
    example = inputs.create_batch(inputs.layout.flat[None], dtype_reference)

    def depends_on_history(other: Any) -> bool:
        sequences = ([example, previous, example] for previous in (example, other, example))
        expected, actual, repeated = (_evaluate_sequence(head, batches) for batches in sequences)
        return _are_equal(expected, repeated) and not _are_equal(expected, actual)

    for change in (1, -1, 0):  # of the integers, which must stay in their range
        obs = perturb_observation(inputs) + change * ~inputs.layout.is_float
        other = inputs.create_batch(obs[None], dtype_reference)
        try:
            # Several times, since a head that draws from its own generator may differ at random.
            is_recurrent = all(depends_on_history(other) for _ in range(8))
        except ValueError, IndexError, RuntimeError, KeyError:  # it does not accept this observation
            continue
        if is_recurrent:
            raise ValueError(RECURRENT_HEAD.format(name=type(head).__name__))
        return
