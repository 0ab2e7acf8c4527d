"""Builds what [method], [optimizer] and [scheduler] describe."""

from typing import Any

import torch
from torch import nn

from rl_torch import methods
from rl_torch.core import validation
from rl_torch.experiments.config import defaults, kinds
from rl_torch.experiments.config.parsing import Config, ConfigError
from rl_torch.experiments.config.sections import Section, Spaces
from rl_torch.heads.linear import has_binary_features, is_linear
from rl_torch.optim import Intentional

SCHEDULER_INTERVAL = 1000


def resolve_method_class(section: Section) -> Any:
    cls = section.resolve_kind("td_lambda")
    if not kinds.is_subclass(cls, methods.Method):
        raise ConfigError(f"method.kind must name a subclass of rl.Method, got {cls!r}.")
    return cls


def needs_linear_head(section: Section) -> bool:
    return issubclass(resolve_method_class(section), methods.TrueOnlineTDLambda | methods.LSTD)


def needs_action_values(section: Section) -> bool:
    default = "max" if issubclass(resolve_method_class(section), methods.QRC) else "sarsa"
    return str(section.explicit.get("bootstrap", default)).lower() != "sarsa"


def is_offline(method: methods.Method) -> bool:
    """Whether `method` updates only at the end of an episode."""
    is_truncated = isinstance(method, methods.TruncatedLambdaReturn)
    return isinstance(method, methods.GradientMC | methods.LambdaReturn) and not is_truncated


def build_method(
    sections: dict[str, Section], head: nn.Module, spaces: Spaces, engine: str, is_epsilon_greedy: bool
) -> methods.Method:
    section, family = sections["method"], defaults.get_family_defaults(head)
    cls = resolve_method_class(section)
    parameters = kinds.get_parameters(cls)
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    options: Config = {"gamma": defaults.GAMMA, "lam": family.lam, "n": defaults.N_STEPS}
    options = {name: value for name, value in options.items() if name in required}
    if "kind" not in section and is_epsilon_greedy:
        options["bootstrap"] = family.bootstrap
    injected: Config = {"head": head, "engine": engine}
    if "optimizer" in parameters:
        learns_q = sections["head"].resolved["action_values"]
        injected["optimizer"] = _build_optimizer(sections["optimizer"], cls, head, spaces, learns_q)
    elif sections["optimizer"].explicit and section.inherited is None:
        raise ConfigError(f"The method {section.resolved['kind']} has no step size. Remove [optimizer].")
    return section.build_object(cls, injected, options)


def _build_optimizer(section: Section, method: type, head: nn.Module, spaces: Spaces, learns_q: bool) -> Any:
    use_sgd = "lr" in section or issubclass(method, methods.TrueOnlineTDLambda | methods.TDRC)
    cls = section.resolve_kind("sgd" if use_sgd or has_binary_features(head) else defaults.DENSE_OPTIMIZER)
    is_tabular, options = defaults.get_family_defaults(head) is defaults.TABULAR, {}
    if "lr" in section:
        lr = kinds.convert_value("optimizer.lr", section.explicit["lr"], float)
        validation.check_number("optimizer.lr", lr, 0)
    elif cls is Intentional and not learns_q:
        options["lr"] = 0.5
    elif cls is torch.optim.SGD and learns_q and is_tabular and issubclass(method, methods.GradientMC):
        options["lr"] = defaults.MONTE_CARLO_TABLE_LR
    elif cls is torch.optim.SGD and is_linear(head):
        options["lr"] = defaults.choose_linear_lr(head, spaces.observation)
    elif cls.__module__.startswith("torch."):
        options["lr"] = 1e-3 if is_linear(head) else defaults.NETWORK_LR
    first_parameter = next(iter(kinds.get_parameters(cls)), "params")
    return section.build_object(cls, {first_parameter: head.parameters()}, options)


def build_scheduler(section: Section, optimizer: torch.optim.Optimizer) -> Any:
    if not section.explicit:
        return None
    cls = section.resolve_kind("exponential")
    validation.check_integer("scheduler.every", section.resolve_key("every", int, SCHEDULER_INTERVAL))
    return section.build_object(cls, {"optimizer": optimizer})
