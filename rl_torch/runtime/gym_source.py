"""Resets or steps one Gymnasium environment, validates its results, and fills in its transition."""

import functools
import math
import struct
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_torch.core import validation
from rl_torch.core.arguments import read_mask, read_number
from rl_torch.core.errors import EnvError
from rl_torch.core.spaces import Layout, get_action_mask
from rl_torch.core.transition import TransitionBuffer
from rl_torch.runtime.progress import EnvState

SHORT_LENGTH = 20  # up to this many numbers, Python checks an observation faster than NumPy does
INTEGER_TYPES = frozenset({int, np.int64, np.int32, np.uint8})
REWARD_TYPES = INTEGER_TYPES | {float, np.float64, np.float32}
FLAG_TYPES = frozenset({bool, np.bool_})
RESULT_FIELDS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}
# A field's descriptor costs a Python call, so `step` indexes the structs' buffers directly.
ACTION_INDEX = EnvState.declared_fields["action_index"].offset
_FIELDS = TransitionBuffer.declared_fields
REWARD, TERMINATED, TRUNCATED = (_FIELDS[name].offset for name in ("reward", "terminated", "truncated"))


def _create_api_error(method_name: str, actual: str) -> EnvError:
    fields = RESULT_FIELDS[method_name]
    return EnvError(
        f"The environment's {method_name} must return {len(fields)} values ({', '.join(fields)}), with info "
        f"a dict, but {actual}. If it has the old Gym API, port it to Gymnasium's, "
        "or wrap it in shimmy.GymV21CompatibilityV0."
    )


def check_result(method_name: str, result: Any, *other_info_types: type) -> Any:
    """Returns `result` if it has the form that Gymnasium specifies for "reset" or "step"."""
    if not isinstance(result, tuple | list):
        raise _create_api_error(method_name, f"it returned one {type(result).__name__}")
    if len(result) != len(RESULT_FIELDS[method_name]):
        raise _create_api_error(method_name, f"it returned {len(result)}")
    if not (result[-1] is None or isinstance(result[-1], (Mapping, *other_info_types))):
        raise _create_api_error(method_name, f"the last is {result[-1]!r}")
    return result


def check_unpacking_error(error: Exception) -> None:
    """Raises EnvError if `error` means that a wrapper could not unpack the result of `reset` or `step`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_library = frame.f_globals.get("__name__", "").startswith(("gymnasium.", "rl_torch.storage."))
    if is_library and "unpack" in (message := str(error)):
        is_step = "expected 5" in message or ("expected 2" not in message and frame.f_code.co_name == "step")
        raise _create_api_error("step" if is_step else "reset", f"unpacking failed: {message}") from None


def _read_flags(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    try:
        return validation.read_flag("terminated", terminated), validation.read_flag("truncated", truncated)
    except ValueError as error:
        raise EnvError(f"The environment's {error}") from None


def _read_reward(reward: Any) -> float:
    try:
        return read_number("reward", reward)
    except ValueError as error:
        is_vector = isinstance(reward, list | tuple) or math.prod(getattr(reward, "shape", ())) > 1
        advice = " Reduce it to one with gymnasium.wrappers.TransformReward." if is_vector else ""
        raise EnvError(f"The environment's {error}{advice}") from None


class GymSource:
    def __init__(self, env: Any, state: EnvState, layout: Layout, action_space: Any) -> None:
        self.env, self.state, self.host, self.layout = env, state, state.host, layout
        self.next_obs = state.transition.next_obs
        self.seed: int | None = None  # for the next reset
        self.is_inside = False  # true while an exception would be the environment's
        self.is_masked = True  # until an observation comes with no mask
        self.has_mask_in_obs = isinstance(layout.structure, dict) and "action_mask" in layout.structure
        self.view, self.buffer = self.next_obs.reshape(layout.shape), self.next_obs.data
        self.shape, self.is_short = layout.shape, layout.size <= SHORT_LENGTH
        # Observations of these types can be copied with no further check of their type.
        self.scalar_types = INTEGER_TYPES if layout.shape == () else frozenset()
        self.dtype: np.dtype[Any] | None = None
        self.is_float = False  # of that dtype
        # The fast path of `step` takes an int, or a short vector of floats, from an environment with no mask.
        is_short_vector = self.is_short and not layout.is_nested and layout.shape == (layout.size,)
        vector_type = np.ndarray if is_short_vector and not layout.is_discrete else None
        self.unmasked_fast_type = int if layout.shape == () else vector_type
        self.fast_type: Any = None
        self.write_obs = functools.partial(struct.Struct(f"{layout.size}d").pack_into, self.buffer, 0)
        self.reals, self.integers = state.transition.field_reals, state.transition.field_integers
        self.state_fields, self.is_discrete = state.field_integers, len(state.mask) > 0
        self.first_action = int(action_space.start) if self.is_discrete else 0

    def set_seed(self, seed: int, step_count: int) -> None:
        """For a run that has made `step_count` steps. Later resets continue from the restored generator."""
        self.seed = None if step_count else seed

    def reset(self) -> None:
        seed, self.seed, self.is_inside = self.seed, None, True
        try:
            result = self.env.reset(seed=seed)
        except (ValueError, TypeError) as error:
            check_unpacking_error(error)
            raise
        self.read_observation(*check_result("reset", result))
        self.is_inside = False

    def step(self) -> None:
        """The common result is copied in this frame. Any other, valid or not, goes to `read_step`."""
        self.is_inside = True
        action = self.state_fields[ACTION_INDEX] + self.first_action if self.is_discrete else self.host.action
        try:
            result = self.env.step(action)
        except (ValueError, TypeError) as error:
            check_unpacking_error(error)
            raise
        try:
            obs, reward, terminated, truncated, info = result
            if (
                type(obs) is self.fast_type
                and type(reward) is float
                and terminated is truncated is False
                and "action_mask" not in info
            ):
                if type(obs) is int:
                    self.buffer[0], total = obs, reward
                else:
                    self.write_obs(*(values := obs.tolist()))  # raises for another shape, or for text
                    total = sum(values, reward)
                if math.isfinite(total):
                    self.reals[REWARD] = reward
                    self.integers[TERMINATED] = self.integers[TRUNCATED] = 0
                    self.host.obs, self.is_inside = obs, False
                    return
        except ValueError, TypeError, struct.error:
            pass
        self.read_step(result)
        self.is_inside = False

    def read_step(self, result: Any) -> None:
        if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
            check_result("step", result)
        obs, reward, terminated, truncated, info = result
        if type(reward) not in REWARD_TYPES or not math.isfinite(reward):
            reward = _read_reward(reward)
        if type(terminated) not in FLAG_TYPES or type(truncated) not in FLAG_TYPES:
            terminated, truncated = _read_flags(terminated, truncated)
        self.reals[REWARD] = reward
        self.integers[TERMINATED], self.integers[TRUNCATED] = 1 if terminated else 0, 1 if truncated else 0
        if not terminated:
            self.read_observation(obs, info)

    def read_observation(self, obs: Any, info: Mapping[str, Any] | None) -> None:
        self.host.obs = obs
        if type(obs) in self.scalar_types:
            self.buffer[0] = obs
        else:
            if type(obs) is np.ndarray and obs.dtype is self.dtype and obs.shape == self.shape:
                self.view[...] = obs
            else:
                self.next_obs[:] = self._flatten_observation(obs)
            if self.is_float:
                total = sum(self.buffer.tolist()) if self.is_short else self.next_obs.sum()
                if not math.isfinite(total):
                    raise EnvError(f"The environment returned an observation that is not finite: {obs}.")
        if self.is_masked or self.has_mask_in_obs or (info and "action_mask" in info):
            self._read_mask(obs, info)

    def _flatten_observation(self, obs: Any) -> Any:
        expected = self.layout
        is_flat_tuple = type(obs) is tuple and expected.shapes == [(len(obs),)]
        if is_flat_tuple and INTEGER_TYPES.issuperset(map(type, obs)):
            return obs
        try:
            actual = Layout(obs)
        except ValueError as error:
            raise EnvError(f"The environment returned a bad observation. {error}") from None
        if not expected.has_same_shape(actual):
            raise EnvError(
                f"The environment returned an observation of shape {actual.describe_shape()}, but its "
                f"observation space has shape {expected.describe_shape()}."
            )
        self.is_float = not actual.is_discrete
        if expected.accepts_layout(actual):
            self.dtype = obs.dtype if type(obs) is np.ndarray else None
        else:
            self.dtype, integers = None, actual.flat[~expected.is_float]
            if (is_fraction := integers != np.floor(integers)).any():
                raise EnvError(
                    f"The environment returned {integers[is_fraction][0]} in an observation, where its "
                    "observation space has an integer dtype. Declare the space as a Box with a float dtype."
                )
        return actual.flat

    def _read_mask(self, obs: Any, info: Mapping[str, Any] | None) -> None:
        state, mask = self.state, get_action_mask(obs, info)
        if not self.is_discrete:
            self.host.space_mask = mask
        elif mask is None:
            state.mask[:] = 1
        elif type(mask) is np.ndarray and mask.shape == state.mask.shape and set(mask.tolist()) == {0, 1}:
            state.mask[:] = mask
        else:
            try:
                state.mask[:] = read_mask("action_mask", mask, len(state.mask))
            except (ValueError, TypeError) as error:
                raise EnvError(f"The environment's {error}") from None
        self.is_masked = mask is not None
        self.fast_type = None if self.is_masked else self.unmasked_fast_type
