"""The base class of heads."""

from torch import Tensor, nn

from rl_torch.core.blueprint import Rebuildable
from rl_torch.core.validation import check_integer
from rl_torch.features import Raw
from rl_torch.features.base import as_vectors
from rl_torch.features.grid import GridFeatures
from rl_torch.heads.moments import RunningMoments


class ValueHead(Rebuildable):
    """Maps observations to `(batch,)`, or to `(batch, n_actions)` when given `n_actions`.

    A subclass defines `estimate`, or `forward` itself. Learning updates the running statistics and `forward`
    only reads them, so a head takes raw observations and returns values in the environment's reward units.

    Args:
        n_actions: The number of action values, or None for a state value.
        normalize: The number of inputs to standardise, or 0.
        scale_rewards: Whether to learn in units of the discounted return's standard deviation.
    """

    def __init__(
        self, n_actions: int | None = None, *, normalize: int = 0, scale_rewards: bool = False
    ) -> None:
        super().__init__()
        self.n_actions = None if n_actions is None else check_integer("n_actions", n_actions)
        self.n_outputs = self.n_actions or 1
        self.n_normalized = normalize
        self.observation_moments = RunningMoments(normalize) if normalize else None
        self.return_moments = RunningMoments(1) if scale_rewards else None

    def estimate(self, inputs: Tensor) -> Tensor:
        """`(batch, n_outputs)`, from `inputs` after `normalize`, and in the units of `scale_rewards`."""
        raise NotImplementedError(f"{type(self).__name__} must define estimate or forward.")

    def forward(self, obs: Tensor) -> Tensor:
        if self.observation_moments is not None:
            obs = self.observation_moments(as_vectors(obs, self.n_normalized))
        values = self.estimate(obs)
        if self.return_moments is not None:
            values = values * self.return_moments.deviation
        return values if self.n_actions else values.squeeze(-1)


def as_features(features: nn.Module | int, constant: bool) -> nn.Module:
    if not isinstance(features, nn.Module):
        return Raw(features, constant)
    if not hasattr(features, "n_features"):
        raise ValueError(f"A feature module needs n_features, and {type(features).__name__} has none.")
    return features


def count_normalized_inputs(features: nn.Module, normalize: bool) -> int:
    if not normalize:
        return 0
    if isinstance(features, GridFeatures) or hasattr(features, "box") or not hasattr(features, "n_inputs"):
        raise ValueError(f"normalize applies to raw and polynomial inputs, not to {type(features).__name__}.")
    return features.n_inputs  # type: ignore[return-value]
