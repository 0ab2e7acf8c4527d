"""Builds the head that [head] and [features] describe."""

import functools
from typing import Any

import torch
from torch import nn

from rl_torch.experiments.config import defaults, kinds
from rl_torch.experiments.config.parsing import Config, ConfigError
from rl_torch.experiments.config.sections import Section, Spaces
from rl_torch.features import Concatenate, Polynomial
from rl_torch.heads import ConvValue, LinearValue, MLPValue, PolynomialValue

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}
# The keys that format 1 saved for every conv head. It read all images as channels-last.
FORMAT_1_CONV_KEYS = {"kind", "action_values", "channels", "hidden", "activation", *defaults.NETWORK_OPTIONS}


def build_head(
    section: Section, features: Section, spaces: Spaces, needs_q: bool, needs_linear: bool
) -> nn.Module:
    """`needs_q` and `needs_linear` are the requirements of the policy and the method."""
    cls = section.resolve_kind(_choose_head_kind(section, features, spaces, needs_linear))
    has_action_values = section.resolve_key("action_values", bool, needs_q)
    if has_action_values and spaces.n_actions is None:
        message = f"Action values need discrete actions, but the action space is {spaces.action}."
        raise ConfigError(f'{message} Use policy.kind = "uniform", or a custom policy.')
    n_actions = spaces.n_actions if has_action_values else None
    injected = spaces.get_arguments() | {"n_actions": n_actions, "n_outputs": n_actions or 1}
    parameters = kinds.get_parameters(cls)
    if "features" in parameters or (kinds.is_subclass(cls, MLPValue) and "n_inputs" in parameters):
        # Either parameter takes a feature module, or the number of raw inputs.
        name = "features" if "features" in parameters else "n_inputs"
        if features.explicit or (name == "features" and defaults.choose_features_kind(spaces.observation)):
            injected[name] = _build_features(features, spaces)
        elif defaults.has_categories(spaces.observation):
            injected[name] = _build_features(features, spaces, "concatenate")
        else:
            injected[name] = injected["n_inputs"]
    elif features.explicit and section.inherited is None:
        raise ConfigError(f"The head {section.resolved['kind']} takes no [features]. Use linear or mlp.")

    options: Config = dict(defaults.NETWORK_OPTIONS) if kinds.is_subclass(cls, MLPValue, ConvValue) else {}
    if cls in (LinearValue, PolynomialValue):
        options["normalize"] = not needs_linear
    if kinds.is_subclass(cls, ConvValue):
        if "channels_first" not in section and section.explicit.keys() >= FORMAT_1_CONV_KEYS:
            injected["channels_first"] = False
        options["channels_first"] = defaults.is_channels_first(spaces.observation.shape)
    if cls is PolynomialValue:
        options |= _get_polynomial_defaults(section)
    if features.resolved:
        options |= {"normalize": False, "sparsity": 0.0}
    head = section.build_object(cls, injected, options)
    if not isinstance(head, nn.Module):
        raise ConfigError(f"head.kind must return an nn.Module, got {type(head).__name__}.")
    return head


def move_head(head: nn.Module, dtype: str, device: str) -> None:
    if dtype not in DTYPES:
        raise ConfigError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
    if dtype != "float32":  # the cast would round the features' float64 constants
        head.to(DTYPES[dtype])
    try:
        head.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"device {device!r} cannot be used: {error}") from None


def _choose_head_kind(section: Section, features: Section, spaces: Spaces, needs_linear: bool) -> str:
    if "channels_first" in section:
        return "conv"
    has_features = features.explicit or defaults.choose_features_kind(spaces.observation)
    if "hidden" not in section and (has_features or needs_linear):
        return "linear"
    return "conv" if defaults.is_small_image(spaces.observation) and not features.explicit else "mlp"


def get_feature_parameters(cls: Any) -> kinds.Parameters:
    """`for_space` derives the first arguments from the space, and may forward the others to `cls`."""
    if not hasattr(cls, "for_space"):
        return kinds.get_parameters(cls)
    declared = kinds.get_parameters(cls.for_space)
    forwarded = kinds.get_parameters(cls) if kinds.has_var_keyword(cls.for_space) else {}
    derived = next(iter(declared)), "n_inputs"
    return {name: parameter for name, parameter in {**forwarded, **declared}.items() if name not in derived}


def _get_polynomial_defaults(section: Section) -> Config:
    return {} if "order" in section or "exponents" in section else {"degree": defaults.POLYNOMIAL_DEGREE}


def _build_features(section: Section, spaces: Spaces, default_kind: str | None = None) -> nn.Module:
    cls = section.resolve_kind(default_kind or defaults.choose_features_kind(spaces.observation) or "tiles")
    if cls is not Concatenate:
        options = _get_polynomial_defaults(section) if cls is Polynomial else {}
        factory = functools.partial(cls.for_space, spaces.observation) if hasattr(cls, "for_space") else cls
        return section.build_object(factory, spaces.get_arguments(), options, get_feature_parameters(cls))
    tables = section.resolve_key("parts", list[dict[str, Any]], [])
    section.resolve_arguments({})
    parts = [Section(f"{section.name}.parts", table) for table in tables]
    modules = [_build_features(part, spaces) for part in parts]
    section.resolved["parts"] = [part.resolved for part in parts]
    return Concatenate(*modules) if modules else Concatenate.for_space(spaces.observation)
