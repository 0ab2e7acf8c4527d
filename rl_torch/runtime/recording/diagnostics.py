"""Measures the outputs and norms of a run's head."""

import contextlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from rl_torch.backends.autograd.batched import evaluate
from rl_torch.core.structs import FloatArray
from rl_torch.heads.inputs import choose_batch_size
from rl_torch.heads.side_effects import preserve_buffers_and_rng, use_eval_mode
from rl_torch.methods import Method, TDLambda


def compute_outputs(method: Method, rows: FloatArray) -> FloatArray:
    head, estimator = method.head, method.main_estimator
    assert estimator.inputs is not None
    size, dtype_reference = choose_batch_size(head), estimator.get_dtype_reference()
    # A compiled head has no mode-dependent layer, and assigning `training` would trigger its guard.
    mode = contextlib.nullcontext() if method.engine == "compiled" else use_eval_mode(head)
    with preserve_buffers_and_rng(head), mode:
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        return np.concatenate([evaluate(head, estimator.inputs, batch, dtype_reference) for batch in batches])


def compute_norms(method: Method) -> dict[str, float]:
    groups: dict[str, Iterable[torch.Tensor]] = {"norms/weights": method.head.parameters()}
    if isinstance(method, TDLambda):
        groups["norms/traces"] = method.traces.values()
    return {tag: nn.utils.get_total_norm(tensors).item() for tag, tensors in groups.items()}
