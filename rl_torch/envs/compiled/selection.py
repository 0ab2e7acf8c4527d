"""Decides whether an environment can run in its compiled form."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rl_torch.backends.eligibility import list_replaced_functions
from rl_torch.envs.compiled.acrobot import Acrobot
from rl_torch.envs.compiled.base import CompiledEnv
from rl_torch.envs.compiled.cart_pole import CartPole
from rl_torch.envs.compiled.mountain_car import MountainCar
from rl_torch.envs.compiled.tabular import Tabular
from rl_torch.envs.table import TabularEnv

COMPILED_CLASSES: dict[str, type[CompiledEnv]] = {
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": MountainCar,
    "gymnasium.envs.classic_control.cartpole.CartPoleEnv": CartPole,
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": Acrobot,
    "gymnasium.envs.toy_text.frozen_lake.FrozenLakeEnv": Tabular,
    "gymnasium.envs.toy_text.cliffwalking.CliffWalkingEnv": Tabular,
    "gymnasium.envs.toy_text.taxi.TaxiEnv": Tabular,
}
DEFAULT_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
KNOWN_PACKAGES = ("gymnasium.", "rl_torch.")
_trial_results: dict[tuple[Any, ...], bool] = {}


def get_layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def get_time_limits(env: Any) -> list[Any]:
    return [layer for layer in get_layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def is_plainly_wrapped(env: Any) -> bool:
    """Whether there is nothing around the environment but what `gym.make` puts there."""
    *wrappers, _ = layers = list(get_layers(env))
    is_patched = any(map(list_replaced_functions, layers))
    has_default_wrappers = all(type(wrapper) in DEFAULT_WRAPPERS for wrapper in wrappers)
    return has_default_wrappers and not is_patched and len(get_time_limits(env)) < 2


def get_compiled_env_class(env: Any) -> type[CompiledEnv] | None:
    inner = env.unwrapped
    cls = type(inner)
    compiled_class = COMPILED_CLASSES.get(f"{cls.__module__}.{cls.__qualname__}")
    if isinstance(inner, TabularEnv) and (cls.step, cls.reset) == (TabularEnv.step, TabularEnv.reset):
        compiled_class = Tabular
    if compiled_class is None or inner.render_mode == "human" or not is_plainly_wrapped(env):
        return None
    modules = (function.__module__ for function in (cls.step, cls.reset))
    if not (compiled_class.supports_env(inner) and all(name.startswith(KNOWN_PACKAGES) for name in modules)):
        return None
    if (key := (cls, cls.step, cls.reset)) not in _trial_results:
        _trial_results[key] = matches_dynamics(inner, compiled_class)
    return compiled_class if _trial_results[key] else None


def matches_dynamics(env: Any, compiled_class: type[CompiledEnv], steps: int = 60, seed: int = 0) -> bool:
    """A short trial on copies, in case a release of Gymnasium has changed the dynamics."""
    real, shadow = copy.copy(env), copy.copy(env)
    real.reset(seed=seed)
    shadow.reset(seed=seed)
    try:
        compiled = compiled_class(shadow)
        compiled.read_env()
    except AttributeError, ValueError:
        return False
    has_ended = True
    for action in np.random.default_rng(seed).integers(len(compiled.mask), size=steps).tolist():
        if has_ended:
            compiled.reset()
            if not np.array_equal(compiled.obs, np.ravel(real.reset()[0])):
                return False
        obs, reward, has_ended, truncated, _ = real.step(action)
        compiled.step(action)
        is_same_outcome = (compiled.reward, compiled.terminated) == (reward, has_ended)
        if truncated or not (is_same_outcome and np.array_equal(compiled.obs, np.ravel(obs))):
            return False
    return bool(real.np_random.random() == shadow.np_random.random())
