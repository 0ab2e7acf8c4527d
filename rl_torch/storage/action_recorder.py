"""Records the calls to an environment with a checksum of all that it returned, and replays them."""

import copy
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_torch.core.snapshot.capture import ObjectGraph
from rl_torch.core.snapshot.restore import restore_snapshot
from rl_torch.core.snapshot.serialization import deserialize_builtins, serialize_builtins

MAX_BUFFERED_ACTIONS = 100_000  # beyond that they are compressed
MAX_RECORDING_BYTES = 2**28  # compressed; beyond that the recording is dropped, so that memory stays bounded
CHECKED_INFO_KEYS = ("action_mask", "final_obs")
pack_transition = struct.Struct("qd??").pack  # an integer observation, the reward and the flags
SCALAR_TYPES = frozenset({float, int, np.float64, np.float32, np.int64})


def update_checksum(checksum: int, value: Any) -> int:
    if value is None or type(value) in (int, bool, float):
        return zlib.crc32(repr(value).encode(), checksum)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), checksum)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | np.ndarray):
        for item in value.flat if isinstance(value, np.ndarray) else value:
            checksum = update_checksum(checksum, item)
        return checksum
    if isinstance(value, int | float | str | np.generic):
        return zlib.crc32(repr(value).encode(), checksum)
    return update_checksum(checksum, np.asarray(value)) if hasattr(value, "__array__") else checksum


class ActionRecorder:
    """A proxy for `env`. `calls` has a dict for a reset, and `(action,)` or a bare int for a step."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.calls: list[Any] = []
        self.segments: list[tuple[torch.Tensor, int]] = []  # compressed calls, and the checksum after them
        self.checksum = 0
        self.is_complete = True

    def reset(self, **arguments: Any) -> Any:
        self.calls.append(copy.deepcopy(arguments) if "options" in arguments else arguments)
        result = self.env.reset(**arguments)
        self._add_result(result)
        return result

    def step(self, action: Any) -> Any:
        if type(action) is int:
            self.calls.append(action)
        else:
            self.calls.append((action.copy() if type(action) is np.ndarray else action,))
        result = self.env.step(action)
        try:  # the common cases, inline for speed
            obs, reward, terminated, truncated, info = result
            if type(reward) in SCALAR_TYPES and not (info and "action_mask" in info):
                if terminated:  # a terminal observation may be anything, and is never read
                    content = pack_transition(0, reward, True, truncated)
                elif type(obs) is np.ndarray and not obs.dtype.hasobject:
                    content = obs.tobytes() + pack_transition(0, reward, False, truncated)
                else:
                    content = pack_transition(obs, reward, False, truncated)
                self.checksum = zlib.crc32(content, self.checksum)
                return result
        except TypeError, ValueError, struct.error:
            pass
        self._add_result(result)
        return result

    def _add_result(self, result: Any) -> None:
        """A malformed `result` is ignored, since the driver reports it."""
        if isinstance(result, tuple | list) and result:
            *values, info = result
            if len(values) == 4 and (values[2] is True or values[2] is np.True_):
                values[0] = None  # the terminal observation
            for entries in info if isinstance(info, list) else [info]:
                if isinstance(entries, Mapping):
                    values += [entries.get(key) for key in CHECKED_INFO_KEYS]
            self.checksum = update_checksum(self.checksum, values)

    def restart_recording(self) -> None:
        self.calls, self.segments, self.checksum, self.is_complete = [], [], 0, True

    def discard_recording(self) -> None:
        """For when the environment has changed in a way that the recording does not show."""
        self.restart_recording()
        self.is_complete = False

    def limit_memory(self) -> None:
        if not self.is_complete:
            self.calls.clear()
        elif len(self.calls) * getattr(self.env, "num_envs", 1) > MAX_BUFFERED_ACTIONS:
            self.compress_calls()

    def compress_calls(self) -> None:
        if self.calls and self.is_complete:
            calls, graph = _create_call_graph()
            calls += self.calls
            self.segments.append((serialize_builtins(graph.capture_snapshot()), self.checksum))
            self.calls = []
        if sum(len(segment) for segment, _ in self.segments) > MAX_RECORDING_BYTES:
            self.discard_recording()

    def replay_segments(self, segments: list[tuple[torch.Tensor, int]]) -> bool:
        """Whether every call returns what it did when it was recorded."""
        self.restart_recording()
        for segment, expected_checksum in segments:
            calls, graph = _create_call_graph()
            if restore_snapshot(graph, deserialize_builtins(segment)):
                return False
            try:
                for call in calls:
                    if isinstance(call, dict):
                        ActionRecorder.reset(self, **call)
                    else:
                        self.step(call[0] if isinstance(call, tuple) else call)
            except Exception:  # in another state, the environment may reject an action that was legal
                return False
            self.calls.clear()
            if self.checksum != expected_checksum:
                return False
        self.segments = list(segments)
        return True


def _create_call_graph() -> tuple[list[Any], ObjectGraph]:
    calls: list[Any] = []
    return calls, ObjectGraph({"calls": {"calls": calls}})
