"""Carries the statistics of Gymnasium's normalising wrappers from training to evaluation, with the head."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from rl_torch.core.compat.gymnasium import UPDATE_STATISTICS_ATTRIBUTE
from rl_torch.core.randomness import pack_numpy, unpack_numpy
from rl_torch.envs.compiled.selection import get_layers, is_plainly_wrapped

HEAD_ATTRIBUTE = "_env_statistics"
OBSERVATIONS, RETURNS = "obs_rms", "return_rms"  # the wrappers' attributes

type Moments = dict[str, list[RunningMeanStd]]


class EnvStatistics:
    """For each attribute, the moments of each wrapper that has it, from the outermost.

    While a run is in progress they are read from its environment, so that a callback can evaluate the head.
    """

    def __init__(self, moments: Moments, read_moments: Callable[[], Moments] | None = None) -> None:
        self._moments, self._read_moments = moments, read_moments

    def get_moments(self) -> Moments:
        return self._read_moments() if self._read_moments else self._moments

    def detach_env(self) -> None:
        with contextlib.suppress(Exception):  # the workers of a failed run may have exited
            self._moments = self.get_moments()
        self._read_moments = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_moments": self.get_moments(), "_read_moments": None}


def _find_normalizers(env: Any, attribute: str) -> list[Any]:
    return [layer for layer in get_layers(env) if isinstance(vars(layer).get(attribute), RunningMeanStd)]


def _read_moments(env: Any) -> Moments:
    moments, inner = {}, env.unwrapped
    for attribute in (OBSERVATIONS, RETURNS):
        values = [copy.deepcopy(vars(layer)[attribute]) for layer in _find_normalizers(env, attribute)]
        if isinstance(inner, gym.vector.SyncVectorEnv):
            groups = zip(*(_find_normalizers(member, attribute) for member in inner.envs), strict=False)
            values += [_pool_moments([vars(wrapper)[attribute] for wrapper in group]) for group in groups]
        elif isinstance(inner, gym.vector.AsyncVectorEnv) and all(inner.call("has_wrapper_attr", attribute)):
            values.append(_pool_moments(list(inner.get_attr(attribute))))
        if values:
            moments[attribute] = values
    return moments


def _pool_moments(parts: list[RunningMeanStd]) -> RunningMeanStd:
    pooled = copy.deepcopy(parts[0])
    for part in parts[1:]:
        pooled.update_from_moments(part.mean, part.var, part.count)
    return pooled


@contextlib.contextmanager
def track_statistics(env: Any, head: nn.Module) -> Iterator[None]:
    """Attaches the statistics of `env` to `head`, for the duration of a run and after it."""
    vars(head).pop(HEAD_ATTRIBUTE, None)
    with contextlib.ExitStack() as stack:
        if moments := _read_moments(env):
            vars(head)[HEAD_ATTRIBUTE] = statistics = EnvStatistics(moments, lambda: _read_moments(env))
            stack.callback(statistics.detach_env)
        yield


def _get_head_moments(head: nn.Module) -> Moments:
    owner = next((module for module in head.modules() if HEAD_ATTRIBUTE in vars(module)), None)
    return vars(owner)[HEAD_ATTRIBUTE].get_moments() if owner is not None else {}


def export_statistics(head: nn.Module) -> dict[str, Any]:
    moments = _get_head_moments(head)
    return {name: [pack_numpy([m.mean, m.var, m.count]) for m in parts] for name, parts in moments.items()}


def import_statistics(head: nn.Module, exported: dict[str, Any]) -> None:
    moments: Moments = {name: [] for name in exported}
    for name, parts in exported.items():
        for part in parts:
            moments[name].append(restored := RunningMeanStd())
            restored.mean, restored.var, restored.count = unpack_numpy(part)
    vars(head).pop(HEAD_ATTRIBUTE, None)
    if moments:
        vars(head)[HEAD_ATTRIBUTE] = EnvStatistics(moments)


@contextlib.contextmanager
def freeze_statistics(env: gym.Env[Any, Any], head: nn.Module) -> Iterator[gym.Env[Any, Any]]:
    """Yields `env` with the statistics that `head` was trained under. Its own are restored afterwards."""
    trained = _get_head_moments(head)
    shapes = [np.shape(moments.mean) for moments in trained.get(OBSERVATIONS, ())]
    if shapes == [env.observation_space.shape] and is_plainly_wrapped(env):
        env = gym.wrappers.NormalizeObservation(env)
    _check_normalizers(env, shapes)
    with contextlib.ExitStack() as stack:
        for attribute in (OBSERVATIONS, RETURNS):
            replacements = iter(trained.get(attribute, ()))
            for wrapper in _find_normalizers(env, attribute):
                names = vars(wrapper).keys() & {attribute, UPDATE_STATISTICS_ATTRIBUTE, "discounted_reward"}
                stack.callback(vars(wrapper).update, {name: vars(wrapper)[name] for name in names})
                setattr(wrapper, attribute, copy.deepcopy(next(replacements, vars(wrapper)[attribute])))
                wrapper.update_running_mean = False
        yield env


def _check_normalizers(env: gym.Env[Any, Any], trained_shapes: list[tuple[int, ...]]) -> None:
    normalizers = _find_normalizers(env, OBSERVATIONS)
    shapes = [np.shape(wrapper.obs_rms.mean) for wrapper in normalizers]
    # A TransformObservation may apply the training statistics itself.
    is_transformed = any(type(layer) is gym.wrappers.TransformObservation for layer in get_layers(env))
    if trained_shapes and shapes != trained_shapes and (shapes or not is_transformed):
        expected = f"The head was trained under NormalizeObservation of shapes {trained_shapes}"
        hint = "Wrap env as it was wrapped in training."
        raise ValueError(f"{expected}, but env has {shapes or 'none'}. {hint}")
    if not trained_shapes and any(w.update_running_mean and w.obs_rms.count < 1 for w in normalizers):
        message = "env has a new NormalizeObservation, and the head has no training statistics for it."
        sources = "the head from rl.train or rl.load, or the wrapper that it was trained under"
        raise ValueError(f"{message} Pass {sources}, or copy its obs_rms.")
