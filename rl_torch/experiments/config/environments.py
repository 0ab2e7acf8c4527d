"""Builds the environment that the [env] section describes."""

import contextlib
import functools
import importlib.util
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from rl_torch.core import spaces, validation
from rl_torch.experiments.config import kinds
from rl_torch.experiments.config.parsing import ConfigError, suggest_name

MAX_ENVS = 4096
# The modules that register these ids when they are imported.
REGISTERING_MODULES = {r"ALE/|\w+NoFrameskip-v": "ale_py", r"MiniGrid-|BabyAI-": "minigrid"}


def _resolve_id(id: str) -> str:
    """Registers MinAtar's ids. Returns "module:id" for an id that another known package registers."""
    if id.lower().startswith("minatar/") and "MinAtar/Breakout-v1" not in gym.registry:
        try:
            from minatar.gym import register_envs
        except ImportError:
            raise ConfigError('MinAtar is an extra. Install it with: pip install ".[minatar]"') from None
        register_envs()
    for pattern, module in REGISTERING_MODULES.items():
        if re.match(pattern, id, re.IGNORECASE):
            if importlib.util.find_spec(module):
                return f"{module}:{id}"
            if id not in gym.registry:
                package = module.replace("_", "-")
                raise ConfigError(f"The environment {module}:{id} needs a package: pip install {package}")
    return id


def _create_unknown_id_error(id: str) -> ConfigError:
    module, _, name = id.rpartition(":")
    # An id matches with or without its namespace.
    options = {alias: env_id for env_id in gym.registry for alias in (env_id, env_id.rpartition("/")[2])}
    hint = "" if module else f" If a module registers it, write module:id, as in env.id=my_module:{name}."
    return ConfigError(f"Unknown environment {id!r}.{suggest_name(name, options)}{hint}")


def _check_kwargs(env: gym.Env[Any, Any], kwargs: dict[str, Any]) -> None:
    entry_point = env.spec and env.spec.entry_point
    creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    parameters: dict[str, Any] = {}
    for target in (type(env.unwrapped), creator):  # a factory function may pass its **kwargs to the class
        with contextlib.suppress(TypeError, ValueError):  # a native callable has no signature
            parameters |= kinds.get_parameters(target)  # type: ignore[arg-type]
    for name, value in kwargs.items():
        kinds.check_boolean_text(f"env.kwargs.{name}", value, parameters.get(name))


def _filter_observation(env: gym.Env[Any, Any], filter_keys: list[str] | str) -> gym.Env[Any, Any]:
    space = env.observation_space
    if not isinstance(space, gym.spaces.Dict):
        raise ConfigError(f"env.filter_keys needs Dict observations, but their space is {space}.")
    keys = re.findall(r"[^\s,\[\]]+", filter_keys) if isinstance(filter_keys, str) else filter_keys
    if not keys or set(keys) - space.keys():
        raise ConfigError(f"env.filter_keys must name some of {list(space.keys())}, got {filter_keys!r}.")
    return gym.wrappers.FilterObservation(env, keys)


def _check_observation_space(id: str, space: gym.Space[Any]) -> None:
    try:
        spaces.get_bounds(space)
    except ValueError as error:
        supported_keys = []
        for key, subspace in space.items() if isinstance(space, gym.spaces.Dict) else ():
            with contextlib.suppress(ValueError):
                spaces.get_bounds(subspace)
                supported_keys.append(str(key))
        hint = f" In a config: env.id={id} env.filter_keys={','.join(supported_keys)}"
        raise ConfigError(f"{error}{hint if supported_keys else ''}") from None


def _make_single_env(id: str, time_limit: int | None, kwargs: dict[str, Any], filter_keys: Any) -> Any:
    try:
        with kinds.allow_working_directory_imports():
            env = gym.make(id, time_limit, **kwargs)
    except gym.error.UnregisteredEnv, gym.error.DeprecatedEnv:
        raise _create_unknown_id_error(id) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition(" was raised from the environment creator")[0]
        raise ConfigError(f"The environment {id!r} cannot be made: {cause}") from error
    with contextlib.ExitStack() as on_error:
        on_error.callback(env.close)
        _check_kwargs(env, kwargs)
        env = env if filter_keys is None else _filter_observation(env, filter_keys)
        _check_observation_space(id, env.observation_space)
        on_error.pop_all()
    return env


def make_env(
    id: str,
    max_episode_steps: int | None = None,
    kwargs: dict[str, Any] | None = None,
    num_envs: int | None = None,
    filter_keys: list[str] | str | None = None,
) -> Any:
    """The parameters are the keys of [env], which docs/config.md describes."""
    id = _resolve_id(id.strip())
    if max_episode_steps not in (None, -1):
        validation.check_integer("env.max_episode_steps", max_episode_steps)
    factory = functools.partial(_make_single_env, id, max_episode_steps, kwargs or {}, filter_keys)
    if num_envs is None:
        return factory()
    env_count = validation.check_integer("env.num_envs", num_envs, high=MAX_ENVS)
    return gym.vector.SyncVectorEnv([factory] * env_count)
