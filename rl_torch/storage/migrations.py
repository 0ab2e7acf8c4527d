"""Migrates a checkpoint of format 1, and restores the environment state that it holds.

Format 1 stored an environment in one of three ways: the state of its compiled counterpart, its
`state_dict`, or the actions of its current episode. It has no record of the run's initial settings.
"""

import contextlib
import hashlib
import inspect
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_torch.core import blueprint, randomness, structs
from rl_torch.core.compat import gymnasium as compat
from rl_torch.core.randomness import pack_numpy, unpack_numpy
from rl_torch.core.snapshot.attributes import get_own_attributes
from rl_torch.core.snapshot.classification import has_state_dict
from rl_torch.core.snapshot.description import Settings
from rl_torch.core.spaces import Layout
from rl_torch.envs.compiled import selection
from rl_torch.methods import Method
from rl_torch.methods.state_migration import migrate_transition
from rl_torch.storage.env_checkpointer import EnvCheckpointer, RestoreReport
from rl_torch.storage.normalization import OBSERVATIONS, RETURNS
from rl_torch.storage.settings import describe_head, describe_optimizer_groups

UNRESTORED = "the checkpoint has format 1, and its recorded episode could not be replayed"
UNVERIFIED = "the checkpoint has format 1, which lacks the state that {} may keep between episodes"


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    interaction = state["interaction"]
    states = []
    for row in interaction["loops"]:
        episode = {name: row["loop"][name] for name in ("in_episode", "episode_return", "episode_length")}
        transition = migrate_transition(row["now"])
        states.append({"episode": episode, "transition": transition, "action_index": row["action"][0]})
    has_begun = interaction["env"] is not None and interaction["progress"]["steps"] > 0
    migrated = {"env": {"format_1": interaction["env"]}, "states": states, "has_begun": has_begun}
    return state | {
        "format": 2,
        "settings": None,
        "platform": {},
        "statistics": _extract_statistics(interaction["env"] or {}),
        "callback": {"generators": {}, "schedulers": {}},
        "interaction": interaction | migrated,
        "log": state["log"] | {"monitor": {}},
    }


def _extract_statistics(env_state: dict[str, Any]) -> dict[str, Any]:
    """Each wrapper stored its mean, variance and count, and NormalizeReward then its discounted reward."""
    values, statistics = list(env_state.get("carried", [])[1:]), dict[str, Any]()
    while len(values) >= 3:
        is_scalar = np.ndim(unpack_numpy(values[0])) == 0
        is_reward = is_scalar and len(values) > 3 and np.shape(unpack_numpy(values[3])) == (1,)
        statistics.setdefault(RETURNS if is_reward else OBSERVATIONS, []).append(values[:3])
        del values[: 3 + is_reward]
    return statistics


def infer_settings(state: dict[str, Any], may_have_changed: bool) -> Settings:
    """The learner's and the policies' initial settings, as far as the checkpoint shows them.

    It has the latest values, which are the initial ones unless user code `may_have_changed` them.
    """
    learner: Settings = {}
    with contextlib.suppress(TypeError), torch.random.fork_rng(devices=[]):  # a class that is not imported
        if state["blueprint"] is not None:
            head_settings = describe_head(blueprint.rebuild_value(state["blueprint"])).items()
            learner |= {k: v for k, v in head_settings if not k.endswith((".dtype", ".requires_grad"))}
    groups = state["method"]["optimizer"]["param_groups"]
    initial_rates = [{"initial_lr": group["initial_lr"]} if "initial_lr" in group else {} for group in groups]
    learner |= describe_optimizer_groups("optimizer", initial_rates)
    if may_have_changed:
        return learner
    if not any(initial_rates):
        learner |= describe_optimizer_groups("optimizer", groups)
    rule = state["method"]["parts"]["rule"]
    names = ("gamma", "lam", "n", "beta", "bootstrap", "trace", "first_visit", "meta_lr", "step_decay")
    learner |= {f"method.{name}": rule[name] for name in names if name in rule}
    for name, saved in zip(("policy", "target_policy"), state["interaction"]["settings"], strict=True):
        learner |= {f"{name}.{key}": saved[key] for key in saved.keys() & {"epsilon", "temperature"}}
    return learner


def find_unsaved_attributes(method: Method) -> list[str]:
    """Format 1 has only the numbers and arrays of a method and its optimizer, unless they are private."""
    return [
        f"the checkpoint has format 1, which lacks {type(owner).__name__}.{name}"
        for owner in (method, method.optimizer)
        for name, value in get_own_attributes(owner).items()
        if not (isinstance(value, str | tuple) or inspect.isroutine(value))
        and not (isinstance(owner, structs.Struct) and name in structs.get_state(owner))
    ]


def restore_interaction(checkpointer: EnvCheckpointer, state: dict[str, Any], policies: Any) -> RestoreReport:
    """`state` is the "interaction" of a migrated checkpoint."""
    checkpointer.pending_actions[:] = [unpack_numpy(loop["action"])[1] for loop in state["loops"]]
    for policy, saved in zip(policies, state["settings"], strict=True):
        if isinstance(policy, structs.Struct):
            structs.set_state(policy, {name: saved[name] for name in saved.keys() - {"table"}})
    env_state = state["env"]["format_1"]
    return RestoreReport() if env_state is None else _restore_env(checkpointer, env_state, state["seed"])


def _restore_env(checkpointer: EnvCheckpointer, state: dict[str, Any], seed: int) -> RestoreReport:
    env = checkpointer.env
    if isinstance(env, gym.Env):
        checkpointer.has_reset = True
        checkpointer.discard_recording()
        return _restore_single_env(env, state, seed)
    if "singles" not in state or type(env) is not gym.vector.SyncVectorEnv:
        return _replay_vector_env(checkpointer, state)
    checkpointer.reset(seed=seed)
    checkpointer.discard_recording()
    compat.get_autoreset_mask(env)[:] = state["ended"]
    members = enumerate(zip(env.envs, state["singles"], strict=True))
    reports = [_restore_single_env(member, saved, seed + index) for index, (member, saved) in members]
    problems = dict.fromkeys(problem for report in reports for problem in report.problems)
    return RestoreReport(all(report.continues_episode for report in reports), list(problems))


def _restore_single_env(env: gym.Env[Any, Any], state: dict[str, Any], seed: int) -> RestoreReport:
    report, classes = RestoreReport(), map(type, selection.get_layers(env))
    custom = [cls.__name__ for cls in classes if not cls.__module__.startswith(("gymnasium.", "rl_torch."))]
    if state.get("seed") is None:  # else the replay begins with this reset
        env.reset(seed=seed)
    if "twin" in state and (compiled_class := selection.get_compiled_env_class(env)):
        compiled_env = compiled_class(env.unwrapped)
        compiled_env.state[:], compiled_env.terminated = state["twin"], state["terminated"]
        compiled_env.write_env()
    elif "own" in state and has_state_dict(env.unwrapped) and selection.is_plainly_wrapped(env):
        env.unwrapped.load_state_dict(unpack_numpy(state["own"]))  # type: ignore[attr-defined]
    elif not ("actions" in state and _replay_episode(env, state)):
        report = RestoreReport(False, [UNRESTORED])
    elif state["seed"] is None and custom:
        report.problems.append(UNVERIFIED.format(" and ".join(custom)))
    for wrapper, elapsed_steps in zip(selection.get_time_limits(env), state["elapsed"], strict=False):
        compat.set_elapsed_steps(wrapper, elapsed_steps)
    _set_carried_state(env, state["carried"])
    return report


def _replay_episode(env: gym.Env[Any, Any], state: dict[str, Any]) -> bool:
    _set_carried_state(env, state["start"])
    result: tuple[Any, ...] = env.reset(seed=state["seed"])[0], 0.0, False, False
    try:
        for action in _decode_actions(state["actions"]):
            if any(result[2:4]):
                return False
            result = env.step(action)
    except Exception:  # in another state, the environment may reject an action that was legal
        return False
    statistics = [getattr(owner, name) for owner, name in _find_statistics(env)]
    carried_state = pack_numpy([randomness.get_generator_states(_find_generators(env)), *statistics])
    return _compute_digest(result) == state["outcome"] and repr(carried_state) == repr(state["carried"])


def _replay_vector_env(checkpointer: EnvCheckpointer, state: dict[str, Any]) -> RestoreReport:
    """The recording starts at the run's first reset. Replaying it through `checkpointer` converts it."""
    if "actions" in state:
        checkpointer.state_dict()  # which sets the anchor
        is_manual = checkpointer.env.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.DISABLED
        result = checkpointer.reset(seed=state["seed"])[0], 0.0, False, False
        with contextlib.suppress(Exception):
            for action in _decode_actions(state["actions"]):
                result = checkpointer.step(action)
                if is_manual and (has_ended := np.logical_or(*result[2:4])).any():
                    checkpointer.reset(options={"reset_mask": has_ended})
            if _compute_digest(result) == state["outcome"]:
                return RestoreReport()
    checkpointer.discard_recording()
    return RestoreReport(False, [UNRESTORED])


def _decode_actions(actions: Any) -> Any:
    if not isinstance(actions, torch.Tensor):
        return unpack_numpy(actions)
    return actions.tolist() if actions.ndim == 1 else actions.numpy()


def _compute_digest(result: tuple[Any, ...]) -> str:
    obs, *numbers = result[:4]
    parts = [np.ravel(np.asarray(number, np.float64)) for number in numbers]
    with contextlib.suppress(ValueError):  # a terminal observation may be anything
        parts.append(Layout(obs).flat)
    return hashlib.sha256(np.concatenate(parts).tobytes()).hexdigest()


def _find_generators(env: gym.Env[Any, Any]) -> dict[str, randomness.Generator]:
    owners: dict[str, Any] = {}
    for depth, layer in enumerate(reversed(list(selection.get_layers(env)))):
        attributes = {name: value for name, value in vars(layer).items() if name not in ("env", "P")}
        owners |= {f"{depth}.{name}": v for name, v in attributes.items() if not isinstance(v, gym.Space)}
    return randomness.find_generators({"np_random": env.unwrapped.np_random, **owners})


def _find_statistics(env: gym.Env[Any, Any]) -> list[tuple[Any, str]]:
    attributes: list[tuple[Any, str]] = []
    for layer in selection.get_layers(env):
        if isinstance(layer, gym.wrappers.NormalizeObservation):
            attributes += [(layer.obs_rms, name) for name in vars(layer.obs_rms)]
        if isinstance(layer, gym.wrappers.NormalizeReward):
            attributes += [(layer.return_rms, name) for name in vars(layer.return_rms)]
            attributes.append((layer, "discounted_reward"))
    return attributes


def _set_carried_state(env: gym.Env[Any, Any], carried_state: list[Any]) -> None:
    generator_states, *statistics = unpack_numpy(carried_state)
    randomness.set_generator_states(_find_generators(env), generator_states)
    for (owner, name), value in zip(_find_statistics(env), statistics, strict=False):
        setattr(owner, name, value)
