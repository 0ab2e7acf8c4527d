"""A head's values on every state, and the value functions that a linear head can represent."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_torch.analysis.exact.chain import Chain, Weighting, require_defined
from rl_torch.core.structs import FloatArray
from rl_torch.core.validation import check_size_limit
from rl_torch.heads.inputs import choose_batch_size
from rl_torch.heads.side_effects import use_eval_mode

LINEARITY_TOLERANCE = 1e-4  # relative; well above float32 rounding
MAX_FEATURE_ENTRIES = 2**26  # the feature matrix is dense


class LinearSubspace:
    """The value functions that a linear head can represent, in coordinates orthonormal under a weighting.

    Value functions are stacked in arrays of shape (n_states, n_outputs, count). Each output of
    the head has its own weights and weighting, and so its own block of coordinates.
    """

    def __init__(self, chain: Chain, head: nn.Module, gamma: float, weighting: Weighting) -> None:
        weight, features = getattr(head, "weight", None), getattr(head, "features", None)
        if not (isinstance(weight, torch.Tensor) and isinstance(features, nn.Module) and weight.ndim == 2):
            raise ValueError(f"This needs a linear head such as LinearValue, got {type(head).__name__}.")
        n_states, n_actions = chain.policy.shape
        if len(weight) not in (1, n_actions):
            raise ValueError(f"The head has {len(weight)} outputs, but the task has {n_actions} actions.")
        chain.check_discount(gamma)
        self.chain, self.gamma, self.head_weight = chain, gamma, weight
        self.is_action_value = len(weight) > 1
        self.zeros = np.zeros((n_states, len(weight), 1))

        size = n_states * weight.shape[1]
        check_size_limit("states × features", size, MAX_FEATURE_ENTRIES, "Use fewer of either.")
        outputs = _evaluate_all_states(features, n_states, weight.device)
        self.features = outputs.double().numpy()
        _check_linear(head, self.features)
        precision = torch.finfo(outputs.dtype if outputs.is_floating_point() else torch.float64).eps
        weights = chain.compute_pair_weights(weighting)
        self.weights = weights.T if self.is_action_value else weights.sum(axis=1)[None]
        self.bases = [_compute_orthonormal_basis(self.features, row, precision) for row in self.weights]
        bounds = np.cumsum([0, *(basis.shape[1] for basis in self.bases)])
        self.blocks = [slice(begin, end) for begin, end in itertools.pairwise(bounds)]

    def compute_basis_values(self) -> FloatArray:
        """The value function of each coordinate."""
        values = np.zeros((*self.zeros.shape[:2], self.blocks[-1].stop))
        for output, (basis, block) in enumerate(zip(self.bases, self.blocks, strict=True)):
            values[:, output, block] = self.features @ basis
        return values

    def project_values(self, values: FloatArray) -> FloatArray:
        """The coordinates of the nearest representable value functions (11.12)."""
        coordinates = []
        for output, (basis, weights) in enumerate(zip(self.bases, self.weights, strict=True)):
            has_weight = weights > 0
            weighted_basis = weights[has_weight, None] * (self.features[has_weight] @ basis)
            coordinates.append(weighted_basis.T @ require_defined(values[has_weight, output]))
        return np.concatenate(coordinates)

    def compute_weight(self, coordinates: FloatArray) -> torch.Tensor:
        rows = [basis @ coordinates[block, 0] for basis, block in zip(self.bases, self.blocks, strict=True)]
        return torch.from_numpy(np.stack(rows)).to(self.head_weight)

    def project_returns(self, estimates: FloatArray, lam: float, *, with_rewards: bool = True) -> FloatArray:
        """Projects the λ-returns that bootstrap from `estimates`: G = R + γ((1−λ)v(S') + λG') (12.18)."""
        chain, gamma = self.chain, self.gamma
        v = np.einsum("sa,sak->sk", chain.policy, estimates) if self.is_action_value else estimates[:, 0]
        one_step_terms = with_rewards * chain.rewards[:, None] + gamma * (1 - lam) * (chain.transitions @ v)
        returns = chain.compute_discounted_sums(one_step_terms, gamma * lam)
        if not self.is_action_value:
            return self.project_values(returns[:, None])
        next_returns = (chain.pair_transitions @ ((1 - lam) * v + lam * returns)).reshape(estimates.shape)
        return self.project_values(with_rewards * chain.pair_rewards[..., None] + gamma * next_returns)


def compute_head_values(head: nn.Module, n_states: int, n_actions: int) -> FloatArray:
    """The head's values, of shape (n_states, 1) or (n_states, n_actions)."""
    tensors = itertools.chain(head.parameters(), head.buffers())
    outputs = _evaluate_all_states(head, n_states, next((t.device for t in tensors), torch.device("cpu")))
    if outputs.shape not in (shapes := ((n_states,), (n_states, 1), (n_states, n_actions))):
        expected, actual = "{}, {} or {}".format(*shapes), tuple(outputs.shape)
        raise ValueError(f"For {n_states} states the head must return shape {expected}, got {actual}.")
    return outputs.double().reshape(n_states, -1).numpy()


def _check_linear(head: Any, features: FloatArray) -> None:
    """Tests a copy of `head` with random weights: its own may be zeros, which would hide any difference."""
    probe = copy.deepcopy(head)
    weight = np.random.default_rng(0).uniform(size=head.weight.shape)
    probe.weight.data.copy_(torch.from_numpy(weight))
    difference = compute_head_values(probe, len(features), len(weight)) - features @ weight.T
    if (np.abs(difference) > LINEARITY_TOLERANCE * np.abs(features).sum(axis=1, keepdims=True)).any():
        cause = f"the values of this {type(head).__name__} are not its weight times its features"
        hint = "Does it normalise its inputs or override forward?"
        raise ValueError(f"This needs a linear head, but {cause}. {hint}")


def _evaluate_all_states(module: nn.Module, n_states: int, device: torch.device) -> torch.Tensor:
    """Calls `module` in evaluation mode, so that measuring it neither adds noise nor trains it."""
    batches = torch.arange(n_states, device=device).split(choose_batch_size(module))
    with use_eval_mode(module), torch.no_grad():
        return torch.cat([torch.atleast_1d(module(batch)).detach().cpu() for batch in batches])


def _compute_orthonormal_basis(features: FloatArray, weights: FloatArray, precision: float) -> FloatArray:
    """Columns of weights whose value functions are orthonormal under `weights`, and span the subspace."""
    scaled = (np.sqrt(weights)[:, None] * features)[weights > 0]
    is_used = scaled.any(axis=0)
    if not is_used.any():
        return np.zeros((is_used.size, 0))
    # Before weighting, which would make the features of a rare state look like rounding error.
    _, singular_values, directions = np.linalg.svd(features[weights > 0][:, is_used], full_matrices=False)
    tolerance = max(precision, np.finfo(np.float64).eps * max(scaled.shape))
    directions = directions[singular_values > tolerance * singular_values[0]].T
    basis = np.zeros((is_used.size, directions.shape[1]))
    basis[is_used] = directions @ np.linalg.inv(np.linalg.qr(scaled[:, is_used] @ directions, mode="r"))
    return basis
