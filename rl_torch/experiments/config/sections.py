"""One section of a config, and the spaces that its object is built for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym

from rl_torch.core import spaces
from rl_torch.experiments.config import kinds, parsing
from rl_torch.experiments.config.parsing import Config, ConfigError, normalize_key

ENUM_KEYS = ("engine", "dtype", "device", "bootstrap", "trace", "activation")  # their values ignore case


class Spaces(NamedTuple):
    observation: gym.Space[Any]
    action: gym.Space[Any]

    @property
    def n_actions(self) -> int | None:
        return int(self.action.n) if isinstance(self.action, gym.spaces.Discrete) else None

    def get_arguments(self) -> Config:
        """Each is passed to a constructor that has a parameter of its name."""
        return {
            "n_inputs": len(spaces.get_bounds(self.observation).low),
            "shape": self.observation.shape,
            "observation_space": self.observation,
            "action_space": self.action,
        }


class Section:
    """`explicit` has the keys that the user set. `resolved` accumulates them and every default."""

    def __init__(self, name: str, table: Mapping[str, Any]) -> None:
        self.name, self._prefix = name, name and f"{name}."
        self.explicit = parsing.normalize_table(table, self._prefix)
        self.inherited = self.explicit.pop(parsing.INHERITED, None)  # None unless the kind was overridden
        self.resolved: Config = {}

    def __contains__(self, key: str) -> bool:
        return key in self.explicit

    def resolve_kind(self, default: str) -> Any:
        """The class or function that the section names."""
        kind = self.explicit.get("kind", default)
        self.resolved["kind"], target = kinds.find_kind(self.name.partition(".")[0], kind)
        return target

    def resolve_key(self, key: str, annotation: Any, default: Any) -> Any:
        """The value of a `key` that is not a parameter of the kind."""
        self.resolved[key] = self._convert_value(key, annotation) if key in self else default
        return self.resolved[key]

    def resolve_arguments(self, parameters: kinds.Parameters, defaults: Config | None = None) -> Config:
        """The value of each parameter: explicit, else from `defaults`, else from its signature."""
        valid_keys = [*self.resolved, *parameters]
        for key in self.explicit:
            if key not in (*map(normalize_key, valid_keys), *(self.inherited or ())):
                raise parsing.create_key_error(self.name, key, valid_keys, self.resolved.get("kind", ""))
        values = {name: self._get_value(parameter, defaults or {}) for name, parameter in parameters.items()}
        values = {name: value for name, value in values.items() if value is not None}
        self.resolved |= values
        return values

    def build_object(
        self,
        target: Callable[..., Any],
        injected: Config,
        defaults: Config | None = None,
        parameters: kinds.Parameters | None = None,
    ) -> Any:
        """Calls `target` with the section's arguments, and with those of `injected` that it accepts."""
        parameters = kinds.get_parameters(target) if parameters is None else parameters
        remaining = {name: p for name, p in parameters.items() if name not in (*injected, *self.resolved)}
        arguments = self.resolve_arguments(remaining, defaults)
        if target.__module__.startswith("torch."):  # its other parameters differ between versions of torch
            for name in [name for name in arguments if normalize_key(name) not in self and name != "lr"]:
                del arguments[name], self.resolved[name]
        try:
            return target(**arguments, **{name: injected[name] for name in injected if name in parameters})
        except (ValueError, TypeError) as error:
            raise ConfigError(f"[{self.name}] {error}") from error

    def _convert_value(self, key: str, annotation: Any) -> Any:
        value = kinds.convert_value(self._prefix + key, self.explicit[normalize_key(key)], annotation)
        is_builtin = ":" not in self.resolved.get("kind", "")
        return normalize_key(value) if is_builtin and key in ENUM_KEYS and isinstance(value, str) else value

    def _get_value(self, parameter: inspect.Parameter, defaults: Config) -> Any:
        name = parameter.name
        if normalize_key(name) in self:
            value = self._convert_value(name, parameter.annotation)
            if parameter.annotation is Any:
                kinds.check_boolean_text(self._prefix + name, value, parameter)
            return value
        if name in defaults:
            return defaults[name]
        if parameter.default is parameter.empty:
            raise ConfigError(f"{self.resolved.get('kind', 'The config')} needs {self._prefix}{name}.")
        is_serializable = isinstance(parameter.default, int | float | str | tuple)
        return parameter.default if is_serializable else None
