"""Builds what [policy] and [target_policy] describe."""

from typing import Any

from rl_torch.core import validation
from rl_torch.experiments.config import kinds
from rl_torch.experiments.config.parsing import Config, ConfigError
from rl_torch.experiments.config.sections import Section, Spaces
from rl_torch.policies import LinearSchedule


def declare_schedule_keys(start: float, end: float, steps: int | None = None, fraction: float = 1.0) -> None:
    """Without `steps`, a schedule lasts for that `fraction` of the run."""


def resolve_kind(section: Section, spaces: Spaces) -> Any:
    """The policy's class or function, or None for an absent [target_policy]."""
    if section.name == "target_policy":
        return section.resolve_kind("fixed") if section.explicit else None
    return section.resolve_kind("epsilon_greedy" if spaces.n_actions else "uniform")


def build_policy(section: Section, spaces: Spaces, steps: int | None, epsilon: Config | None = None) -> Any:
    """`steps` is the run's length, and `epsilon` the default schedule of ε."""
    target = resolve_kind(section, spaces)
    if not isinstance(target, type):
        section.resolve_arguments({})
        return target
    injected, parameters = spaces.get_arguments(), dict(kinds.get_parameters(target))
    if (name := getattr(target, "scheduled", "")) in parameters:
        default = epsilon if name == "epsilon" else None
        value = section.explicit.get(name, default if steps else None)
        if isinstance(value, dict):
            schedule = _resolve_schedule(Section(f"{section.name}.{name}", value), default, steps)
            section.resolved[name], injected[name] = schedule, LinearSchedule(**schedule)
        else:
            parameters[name] = parameters[name].replace(annotation=float)
    return section.build_object(target, injected, parameters=parameters)


def _resolve_schedule(section: Section, default: Config | None, steps: int | None) -> Config:
    schedule = section.resolve_arguments(kinds.get_parameters(declare_schedule_keys), default)
    fraction = validation.check_number(f"{section.name}.fraction", schedule.pop("fraction"), 0, 1)
    if "steps" not in schedule:
        if steps is None:
            raise ConfigError(f"{section.name} needs steps, since the run's length is given in episodes.")
        schedule["steps"] = max(1, round(fraction * steps))
    validation.check_integer(f"{section.name}.steps", schedule["steps"])
    return schedule
