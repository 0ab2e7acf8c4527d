"""Saves and restores an environment and the policies that act in it.

State that is plain data is restored from a snapshot. An environment with opaque state, such as a physics
engine, is replayed from its anchor: the last snapshot that was complete, or else the one before its first
reset. A replay counts only if every observation, reward and flag matches the recording.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from torch.utils.weak import WeakIdKeyDictionary

from rl_torch.core.digest import compute_digest
from rl_torch.core.randomness import get_global_states, set_global_states
from rl_torch.core.snapshot.capture import ObjectGraph, Snapshot
from rl_torch.core.snapshot.classification import has_state_dict
from rl_torch.core.snapshot.restore import Paths, restore_snapshot
from rl_torch.core.snapshot.serialization import deserialize_builtins, serialize_builtins
from rl_torch.envs.compiled.selection import get_compiled_env_class, get_layers
from rl_torch.storage.action_recorder import ActionRecorder

STATELESS_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
MAX_LISTED_PATHS = 3

# For each environment that a run has stepped: the checksum of the recording if the run ended at a checkpoint.
_final_checksums: Any = WeakIdKeyDictionary()


@dataclass
class RestoreReport:
    continues_episode: bool = True
    problems: list[str] = field(default_factory=list)  # why the run may differ from an uninterrupted one


def get_named_layers(env: Any, prefix: str = "env") -> dict[str, Any]:
    """The inner environment as `prefix`, each wrapper by its class, and a SyncVectorEnv's members."""
    *wrappers, inner = get_layers(env)
    named_layers, counts = {prefix: inner}, Counter[str]()
    for wrapper in reversed(wrappers):
        if type(wrapper) not in STATELESS_WRAPPERS:
            counts[name := type(wrapper).__name__] += 1
            named_layers[f"{prefix}/{name}{counts[name] if counts[name] > 1 else ''}"] = wrapper
    if isinstance(inner, gym.vector.SyncVectorEnv):
        for index, member in enumerate(inner.envs):
            named_layers |= get_named_layers(member, f"{prefix}[{index}]")
    return named_layers


def create_env_graph(env: Any) -> ObjectGraph:
    return ObjectGraph({"env": get_named_layers(env)})


def mark_used(env: Any, checkpointer: EnvCheckpointer | None) -> None:
    """Called when a run that stepped `env` ends."""
    is_at_checkpoint = checkpointer is not None and not checkpointer.calls and checkpointer.is_complete
    _final_checksums[env.unwrapped] = checkpointer.checksum if checkpointer and is_at_checkpoint else None


def is_used(env: Any) -> bool:
    return env.unwrapped in _final_checksums


def format_paths(paths: Paths, separator: str = ", ") -> str:
    suffix = f" and {len(paths) - MAX_LISTED_PATHS} more" if len(paths) > MAX_LISTED_PATHS else ""
    return separator.join(list(paths)[:MAX_LISTED_PATHS]) + suffix


class EnvCheckpointer(ActionRecorder):
    """`start_tracking` must be called before the environment's first reset, for `state_dict` to work."""

    has_reset = False
    _ale: Any = None

    def start_tracking(self, policies: dict[str, Any], excluded: list[Any]) -> None:
        self.pending_actions: list[Any] = []  # chosen, and not yet taken
        self.named_layers = get_named_layers(self.env)
        # A policy may sample from a space that is a class attribute, which no other code names.
        names = ("action_space", "observation_space", "single_action_space", "single_observation_space")
        run_roots = {"actions": self.pending_actions, "spaces": [getattr(self.env, n, None) for n in names]}
        groups = {"env": self.named_layers, "policy": policies, "run": run_roots}
        self.graph = ObjectGraph(groups, excluded)
        self.snapshot = self.graph.initial_snapshot
        self.anchor: dict[str, Any] | None = None
        self.has_reset = self._is_loaded = False
        is_atari = any(node["kind"] == "ale" and node["path"] == "env.ale" for node in self.snapshot["nodes"])
        self._ale = self.env.unwrapped.ale if is_atari else None

    def reset(self, **arguments: Any) -> Any:
        self.has_reset, had_reset = True, self.has_reset
        if self._ale is None or not had_reset:
            return super().reset(**arguments)
        snapshot = self.graph.capture_snapshot(include_ale=True)
        frame_number, anchor = self._ale.getEpisodeFrameNumber(), self._create_anchor(snapshot)
        result = super().reset(**arguments)
        # A wrapper may end an episode at each lost life, without resetting the emulator.
        if self._ale.getEpisodeFrameNumber() < frame_number and not self._get_opaque_paths(snapshot):
            self._set_anchor(anchor)
            self.calls.append(arguments)
            self._add_result(result)
        return result

    def is_initial(self) -> bool:
        """Whether the objects are unchanged since `start_tracking`."""
        return not (self.has_reset or self._is_loaded)

    def _create_anchor(self, snapshot: Snapshot) -> dict[str, Any]:
        flags = {"has_reset": self.has_reset, "was_used": is_used(self.env)}
        return {"snapshot": serialize_builtins(snapshot), "random": get_global_states()} | flags

    def _set_anchor(self, anchor: dict[str, Any] | None) -> None:
        self.anchor = anchor
        self.restart_recording()

    def _get_opaque_paths(self, snapshot: Snapshot) -> list[str]:
        """What keeps the snapshot from being the environment's complete state."""
        external_inputs = sorted(self.graph.code_indexes["env"].external_inputs)
        paths = snapshot["opaque"]["env"] + [f"what {label} reads" for label in external_inputs]
        inner_envs = [layer for layer in self.named_layers.values() if layer is layer.unwrapped]
        if all(has_state_dict(env) or isinstance(env, gym.vector.SyncVectorEnv) for env in inner_envs):
            paths = [path for path in paths if path.startswith("env")]  # `state_dict` covers its inputs
        return [] if paths and isinstance(self.env, gym.Env) and get_compiled_env_class(self.env) else paths

    def state_dict(self) -> dict[str, Any]:
        if not self.is_initial():
            self.snapshot = self.graph.capture_snapshot()
        state = {"has_reset": self.has_reset, "bulk_digests": self.graph.bulk_digests, "replay": None}
        opaque_paths = self._get_opaque_paths(self.snapshot) if self.has_reset else []
        if not opaque_paths:
            self._set_anchor(anchor := self._create_anchor(self.snapshot))
            return state | {"snapshot": anchor["snapshot"], "opaque": []}
        self.compress_calls()
        if self.is_complete and self.anchor:
            state["replay"] = {"anchor": self.anchor, "segments": list(self.segments)}
        return state | {"snapshot": serialize_builtins(self.snapshot), "opaque": opaque_paths}

    def load_state_dict(self, state: dict[str, Any], seed: int, skipped_paths: Paths) -> RestoreReport:
        """`seed` is for a reset whose result is discarded. `skipped_paths` keep their live values."""
        snapshot, report = deserialize_builtins(state["snapshot"]), RestoreReport()
        self.graph.bulk_digests, self._skipped_paths = state["bulk_digests"], skipped_paths
        self.has_reset, self._is_loaded = state["has_reset"], True
        if opaque_paths := state["opaque"]:
            cause = f"{format_paths(opaque_paths)} cannot be saved"
            if state["replay"] is None:
                report = RestoreReport(False, [f"{cause}, and there is no complete recording to replay"])
            elif not self._replay_from_anchor(state["replay"], snapshot, seed, report):
                report = RestoreReport(False, [f"{cause}, and a replay of the recorded actions diverged"])
        is_replayed = bool(opaque_paths) and report.continues_episode
        if self.has_reset and not is_replayed:
            self.env.reset(seed=seed)
            self.discard_recording()
        if failures := restore_snapshot(self.graph, snapshot, is_replayed, skipped_paths):
            report.problems.append(f"{format_paths(failures)} could not be restored")
            report.continues_episode &= not any(path.startswith(("env", "actions")) for path in failures)
        if policy_paths := snapshot["opaque"]["policy"] if self.has_reset else []:
            report.problems.append(f"{format_paths(policy_paths)} cannot be saved")
        return report

    def _replay_from_anchor(self, replay: Any, snapshot: Snapshot, seed: int, report: RestoreReport) -> bool:
        self.anchor = anchor = replay["anchor"]
        segments = replay["segments"]
        wrote_checkpoint = segments and _final_checksums.get(self.env.unwrapped) == segments[-1][1]
        digests = map(_compute_env_digest, (self.graph.initial_snapshot, snapshot))
        if wrote_checkpoint and len(set(digests)) == 1:
            self.segments, self.checksum = list(segments), segments[-1][1]
            return True  # it has not been stepped since
        if anchor["has_reset"]:
            self.env.reset(seed=seed)
        elif is_used(self.env) and not anchor["was_used"]:
            cause = "the environment has been stepped since the checkpoint"
            report.problems.append(f"{cause}, so its hidden state cannot be verified (pass a new one)")
        restore_snapshot(self.graph, deserialize_builtins(anchor["snapshot"]), False, self._skipped_paths)
        set_global_states(anchor["random"])
        return self.replay_segments(segments)


def _compute_env_digest(snapshot: Snapshot) -> str:
    """Omits the spaces, whose generators each run seeds."""
    nodes = [n for n in snapshot["nodes"] if n["path"].startswith("env") and "space" not in n["path"]]
    return compute_digest(repr([(node["path"], node.get("data"), node.get("attributes")) for node in nodes]))
