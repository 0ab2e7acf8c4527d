"""Assembles what a checkpoint holds of a run's objects, checks it against new objects, and loads it."""

import contextlib
import functools
import importlib.metadata
import json
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from torch.optim.lr_scheduler import LRScheduler

import rl_torch
from rl_torch.core import blueprint, randomness
from rl_torch.core.errors import CheckpointError
from rl_torch.core.introspection import get_package
from rl_torch.core.randomness import pack_numpy, unpack_numpy
from rl_torch.core.snapshot.serialization import deserialize_builtins, serialize_builtins
from rl_torch.envs.compiled.selection import get_layers, is_plainly_wrapped
from rl_torch.policies import Policy
from rl_torch.storage import checkpoint, migrations, normalization, settings
from rl_torch.storage.env_checkpointer import format_paths
from rl_torch.storage.settings import RunSettings

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction

type Extras = Mapping[str, Any]  # objects that have a `state_dict`, by name

NUMERIC_LIBRARIES = ("torch", "gymnasium", "numba", "numpy")
MAX_RECORDED_FAILURES = 64

# By run directory: the settings that a failed run left on its objects, which are ahead of its checkpoint.
_settings_at_failure: dict[Path, RunSettings] = {}


@functools.cache
def get_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in NUMERIC_LIBRARIES}
    return {"python": platform.python_version(), "rl_torch": rl_torch.__version__, **libraries}


def is_other_version(saved_platform: dict[str, str]) -> bool:
    """Another release of Python or of a library may give its objects other attributes."""
    return any(saved_platform[name] != version for name, version in get_versions().items())


def _has_plain_state(owner: Any) -> bool:
    return checkpoint.is_plain_data(pack_numpy(owner.state_dict()))


def _get_states(owners: Extras) -> dict[str, Any]:
    return {name: pack_numpy(owner.state_dict()) for name, owner in owners.items()}


def _load_states(owners: Extras, states: dict[str, Any]) -> None:
    for name, owner in owners.items():
        owner.load_state_dict(unpack_numpy(states[name]))


def check_extras(extras: Extras) -> None:
    """Raises before the run starts if its checkpoint would not load."""
    if not isinstance(extras, Mapping):
        raise TypeError(f'extras must be a dict, such as {{"scheduler": scheduler}}, got {extras!r}.')
    for name, extra in extras.items():
        if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
            raise TypeError(f"extras[{name!r}] needs state_dict and load_state_dict, got {extra!r}.")
        if not _has_plain_state(extra):
            raise ValueError(f"The state of extras[{name!r}] must be tensors, arrays and plain data.")


def _get_env_options(env: Any) -> dict[str, Any] | None:
    """What `gym.make` needs beside the id, or None where it cannot make this environment."""
    if not (isinstance(env, gym.Env) and env.spec and is_plainly_wrapped(env)):
        return None
    kwargs = {key: value for key, value in env.spec.kwargs.items() if key != "render_mode"}
    options = {"max_episode_steps": env.spec.max_episode_steps or -1, "kwargs": kwargs}
    try:
        return json.loads(json.dumps(options))
    except TypeError, ValueError:
        return None


def _describe_policy(policy: Any) -> str:
    return type(policy).__name__ if isinstance(policy, Policy) else "none" if policy is None else "a function"


def _describe_setup(interaction: Interaction, extras: Extras) -> dict[str, Any]:
    """The part of the settings that every format has. None is unknown."""
    return {
        "env": interaction.env.spec and interaction.env.spec.id,
        "env_options": _get_env_options(interaction.env),
        "num_envs": getattr(interaction.env, "num_envs", "none"),
        "policy": _describe_policy(interaction.policy),
        "target_policy": _describe_policy(interaction.target_policy),
        "extras": sorted(extras),
    }


class RunState:
    """`is_seed_given` is false if a resumed run is to adopt the saved seed."""

    def __init__(
        self, interaction: Interaction, directory: Path, extras: Extras, callback: Any, is_seed_given: bool
    ) -> None:
        self.interaction, self.method, self.directory = interaction, interaction.method, directory
        self.extras, self.has_callback, self.is_seed_given = extras, callback is not None, is_seed_given
        self.setup = _describe_setup(interaction, extras)
        self.callback_generators = randomness.find_generators({"callback": callback})
        schedulers = randomness.find_instances({"callback": callback}, LRScheduler).values()
        unlisted = [s for s in schedulers if s not in extras.values() and _has_plain_state(s)]
        self.callback_schedulers = {f"scheduler{index or ''}": s for index, s in enumerate(unlisted)}
        self.checkpointer = interaction.start_checkpointer()
        self.initial_settings = self._describe_settings()
        self._architecture: Any = None

    def _describe_settings(self) -> RunSettings:
        extras = {**self.callback_schedulers, **self.extras}
        return settings.describe_run(self.method, self.checkpointer, extras)

    def _describe_platform(self) -> dict[str, str]:
        device = self.method.main_estimator.get_dtype_reference().device.type
        return {"engine": self.method.backend_selector.get_expected_name(), "device": device} | get_versions()

    def _get_blueprint(self) -> Any:
        """A callback may have changed the head."""
        if (architecture := blueprint.describe_architecture(self.method.head)) != self._architecture:
            self._architecture, self._blueprint = architecture, blueprint.create_blueprint(self.method.head)
        return self._blueprint

    def state_dict(self) -> dict[str, Any]:
        interaction_state = self.interaction.state_dict()  # first, since it takes the snapshot
        latest = self.initial_settings if self.checkpointer.is_initial() else self._describe_settings()
        generators = pack_numpy(randomness.get_generator_states(self.callback_generators))
        return {
            "setup": self.setup,
            "settings": serialize_builtins({"initial": self.initial_settings, "latest": latest}),
            "platform": self._describe_platform(),
            "blueprint": self._get_blueprint(),
            "method": self.method.state_dict(),
            "statistics": normalization.export_statistics(self.method.head),
            "interaction": interaction_state,
            "random": randomness.get_global_states(),
            "extras": _get_states(self.extras),
            "callback": {"generators": generators, "schedulers": _get_states(self.callback_schedulers)},
        }

    def record_failed_settings(self) -> None:
        """Allows the same objects to be passed again, although they are ahead of the checkpoint."""
        self.checkpointer.snapshot = self.checkpointer.graph.capture_snapshot()
        _settings_at_failure[self.directory.resolve()] = self._describe_settings()
        if len(_settings_at_failure) > MAX_RECORDED_FAILURES:
            del _settings_at_failure[next(iter(_settings_at_failure))]

    def load_state_dict(self, saved: dict[str, Any]) -> str | None:
        """Returns a note unless the run continues exactly. It raises before it changes anything."""
        saved_settings = None if saved["settings"] is None else deserialize_builtins(saved["settings"])
        try:
            self._check_setup(saved)
            self._check_settings(saved, saved_settings)
            self.method.load_state_dict(saved["method"])
        except ValueError as error:
            raise CheckpointError(f"The run in {self.directory} has another set-up. {error}") from None
        edits = self._find_differences(saved, saved_settings, "variables") if saved_settings else []
        report = self.interaction.load_state_dict(saved["interaction"], {key for key, *_ in edits})
        if saved["steps"]:
            report.problems += [settings.format_difference(*difference) for difference in edits]
            report.problems += self._compare_platforms(saved["platform"])
            report.problems += [] if saved_settings else migrations.find_unsaved_attributes(self.method)
        if saved_settings:
            self.initial_settings = saved_settings["initial"]
            settings.restore_head_settings(self.method.head, saved_settings["latest"]["learner"])
        _load_states(self.extras, saved["extras"])
        report.problems += self._load_callback_state(saved["callback"])
        randomness.set_global_states(saved["random"])
        position = "at" if report.continues_episode else "at a new episode at"
        note = f"The run resumed {position} step {saved['steps']:,}, and may differ from an uninterrupted run"
        return f"{note}: {'; '.join(report.problems)}." if report.problems else None

    def _check_setup(self, saved: dict[str, Any]) -> None:
        for key, value in self.setup.items():
            if None not in (value, saved_value := saved["setup"][key]) and value != saved_value:
                raise ValueError(f"Its {key} was {saved_value}, and now it is {value}.")
        if self.is_seed_given and (saved_seed := saved["interaction"]["seed"]) != self.interaction.seed:
            raise ValueError(f"Its seed was {saved_seed}, and now it is {self.interaction.seed}.")

    def _check_settings(self, saved: dict[str, Any], saved_settings: Any) -> None:
        if saved_settings is None:
            differences = self._find_format_1_differences(saved)
        else:
            differences = self._find_differences(saved, saved_settings, "objects")
            differences += self._find_differences(saved, saved_settings, "initial_state")
            if any(key.startswith("env") for key, *_ in differences):
                random_keys = settings.find_random_attributes(self.interaction.env)
                differences = [difference for difference in differences if difference[0] not in random_keys]
            differences = self._find_differences(saved, saved_settings, "learner") + differences
        if any(key in ("method", "optimizer") for key, *_ in differences):
            return  # `Method.load_state_dict` raises for another class, which explains the other differences
        if differences := settings.drop_consequences(differences):
            text = format_paths([settings.format_difference(*difference) for difference in differences], "; ")
            raise ValueError(
                f"Its {text}. Resume with the settings that it started with, or train in another log_dir, "
                "starting from rl.load of this one."
            )

    def _find_differences(self, saved: dict[str, Any], saved_settings: Any, section: str) -> list[Any]:
        later = [saved_settings["latest"], _settings_at_failure.get(self.directory.resolve())]
        common_keys_only = is_other_version(saved["platform"]) or section in ("initial_state", "variables")
        current, initial = self.initial_settings[section], saved_settings["initial"][section]
        snapshots = [snapshot[section] for snapshot in later if snapshot]
        return settings.find_differences(current, initial, snapshots, common_keys_only=common_keys_only)

    def _find_format_1_differences(self, saved: dict[str, Any]) -> list[Any]:
        env_layers = [layer for root in self.checkpointer.named_layers.values() for layer in get_layers(root)]
        parts = [self.method, self.interaction.policy, *env_layers]
        has_user_code = any(get_package(type(part)) not in ("gymnasium", "rl_torch") for part in parts)
        may_have_changed = self.has_callback or has_user_code or bool(self.extras)
        current = self.initial_settings["learner"] | self.initial_settings["objects"]
        inferred = migrations.infer_settings(saved, may_have_changed)
        return settings.find_differences(current, inferred, [], common_keys_only=True)

    def _compare_platforms(self, saved_platform: dict[str, str]) -> Iterator[str]:
        """Each of these may round differently."""
        current = self._describe_platform()
        for name in ("engine", "device", *NUMERIC_LIBRARIES):
            if saved_platform.get(name, current[name]) != current[name]:
                yield f"{name} was {saved_platform[name]}, and now it is {current[name]}"

    def _load_callback_state(self, state: dict[str, Any]) -> list[str]:
        with contextlib.suppress(TypeError, ValueError):  # another callback, with another type of generator
            randomness.set_generator_states(self.callback_generators, unpack_numpy(state["generators"]))
        if state["schedulers"].keys() != self.callback_schedulers.keys():
            return ["the checkpoint lacks the state of the callback's scheduler"]
        _load_states(self.callback_schedulers, state["schedulers"])
        return []
