"""Builds the objects that a config describes, and trains them."""

import contextlib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tomli_w

from rl_torch.core import validation
from rl_torch.core.errors import CheckpointError
from rl_torch.core.randomness import seed_global_generators
from rl_torch.experiments.config import defaults, heads, kinds, methods, parsing, policies
from rl_torch.experiments.config.environments import make_env
from rl_torch.experiments.config.parsing import SECTIONS, TOP_KEYS, Config, ConfigError
from rl_torch.experiments.config.sections import Section, Spaces
from rl_torch.experiments.sweeps.parallel import use_single_thread
from rl_torch.runtime.recording.monitor import has_time_limit
from rl_torch.runtime.recording.recorder import Logging
from rl_torch.runtime.result import Result
from rl_torch.runtime.run import NEVER, Run
from rl_torch.storage import run_directory

Callback = Callable[[Result], Any] | None
MUTABLE_KEYS = ("steps", "episodes", "log", "engine", "device")  # these may change when a run resumes
# These identify a run's config.toml, which has every default. One of format 1 must not gain a time limit.
FORMAT_1_KEYS = {"head": {"kind", "action_values"}, "log": {"points", "pictures", "checkpoint_seconds"}}


@dataclass
class TopLevelKeys:
    steps: int | None = None
    episodes: int | None = None
    seed: int = 0
    engine: str = "auto"
    dtype: str = "float32"
    device: str = "cpu"


class Experiment:
    """The objects of one run. The attribute `config` has every default resolved, and `text` is its TOML."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        config = parsing.normalize_config(config)
        self._sections = sections = {name: Section(name, config.get(name, {})) for name in SECTIONS}
        top_section = Section("", {key: value for key, value in config.items() if key in TOP_KEYS})
        top_level = top_section.resolve_arguments(kinds.get_parameters(TopLevelKeys))
        self.logging, self.result = sections["log"].build_object(Logging, {}), Result()
        seed = validation.check_integer("seed", top_level["seed"], 0, NEVER)
        self._build_env(seed)
        with seed_global_generators(seed):
            self._build_method(top_level)
            self._build_policies(top_level)
        if self._needs_time_limit():
            self.env.close()
            time_limit = defaults.choose_time_limit(self.spaces.observation)
            sections["env"] = Section("env", config["env"] | {"max_episode_steps": time_limit})
            self._build_env(seed)
        top_level["engine"] = self.method.backend_selector.get_expected_name()
        self.config: Config = {key: top_level[key] for key in TOP_KEYS if key in top_level}
        self.config |= {name: section.resolved for name, section in sections.items() if section.resolved}
        try:
            self.text = tomli_w.dumps(self.config)
        except TypeError as error:
            raise ConfigError(f"The config cannot be serialized as TOML: {error}.") from None

    def _build_env(self, seed: int) -> None:
        section = self._sections["env"]
        if "id" not in section:
            raise ConfigError("Name an environment: env.id=CartPole-v1, or id under [env] in a config file.")
        with seed_global_generators(seed):  # the constructor may sample from them
            self.env = make_env(**section.resolve_arguments(kinds.get_parameters(make_env)))
        single_env = self.env.envs[0] if "num_envs" in section else self.env
        self.spaces = Spaces(single_env.observation_space, single_env.action_space)
        module, colon, _ = section.resolved["id"].strip().rpartition(":")
        section.resolved["id"] = module + colon + single_env.spec.id  # with its version

    def _build_method(self, top_level: Config) -> None:
        sections, spaces = self._sections, self.spaces
        classes = [policies.resolve_kind(sections[name], spaces) for name in ("policy", "target_policy")]
        needs_q = any(getattr(cls, "needs_values", False) for cls in classes)
        needs_q |= methods.needs_action_values(sections["method"])
        needs_linear = methods.needs_linear_head(sections["method"])
        self.head = heads.build_head(sections["head"], sections["features"], spaces, needs_q, needs_linear)
        heads.move_head(self.head, top_level["dtype"], top_level["device"])
        engine, is_epsilon_greedy = top_level["engine"], classes == [kinds.POLICIES["epsilon_greedy"], None]
        self.method = methods.build_method(sections, self.head, spaces, engine, is_epsilon_greedy)
        self.scheduler = methods.build_scheduler(sections["scheduler"], self.method.optimizer)

    def _build_policies(self, top_level: Config) -> None:
        family = defaults.get_family_defaults(self.head)
        if "episodes" not in top_level:
            top_level.setdefault("steps", family.steps)
        steps = top_level.get("steps")
        self.policy = policies.build_policy(self._sections["policy"], self.spaces, steps, family.epsilon)
        self.target_policy = policies.build_policy(self._sections["target_policy"], self.spaces, steps)

    def _needs_time_limit(self) -> bool:
        """An offline method cannot change a greedy policy that is in a cycle, since no episode ends."""
        if not (methods.is_offline(self.method) and getattr(self.policy, "needs_values", False)):
            return False
        is_stored = all(self._sections[name].explicit.keys() >= keys for name, keys in FORMAT_1_KEYS.items())
        return not (is_stored or "max_episode_steps" in self._sections["env"] or has_time_limit(self.env))

    def create_run(self) -> Run:
        """Also validates the environment, the method and the policy against each other."""
        length = self.config.get("steps"), self.config.get("episodes")
        run = Run(self.env, self.method, self.policy, self.target_policy, *length, self.config["seed"], True)
        if scheduler := self.scheduler:
            run.set_callback(lambda _: scheduler.step(), self.config["scheduler"]["every"])
        return run

    def run_training(
        self, directory: str | os.PathLike[str], resume: bool = False, progress_callback: Callback = None
    ) -> Result:
        """Trains into `directory` on one thread, since a batch of one gains nothing from more."""
        run = self.create_run()
        run.progress_callback, self.result = progress_callback, run.result
        extras: Config = {"config": self} | ({"scheduler": self.scheduler} if self.scheduler else {})
        files = run_directory.RunDirectory(directory, resume)
        with contextlib.closing(files), contextlib.closing(self.env), use_single_thread():
            if files.saved:
                self._check_resumable(files.saved)
            files.config_text = self.text
            return run.execute_in(files, self.logging, extras)

    def _check_resumable(self, saved: Config) -> None:
        if "config" not in saved["extras"]:
            raise CheckpointError("This run was made from Python. Resume it with rl.train(..., resume=True).")
        self.load_state_dict(saved["extras"]["config"])
        for unit in ("steps", "episodes"):
            if self.config.get(unit, NEVER) < saved[unit]:
                raise ConfigError(f"The run has already had {saved[unit]:,} {unit}, counted from its start.")

    def state_dict(self) -> Config:
        """The settings that are fixed for the whole run."""
        return {key: value for key, value in tomllib.loads(self.text).items() if key not in MUTABLE_KEYS}

    def load_state_dict(self, saved: Config) -> None:
        """Raises if the config was edited, since the checkpoint's settings would override the edit."""
        settings = self.state_dict()
        for name in settings | saved:
            actual, expected = settings.get(name), saved.get(name)
            if isinstance(actual, dict) and isinstance(expected, dict):  # a newer version may add defaults
                explicit = {key for key in actual if parsing.normalize_key(key) in self._sections[name]}
                actual = {key: value for key, value in actual.items() if key in expected or key in explicit}
            if actual != expected:
                raise CheckpointError(f"{run_directory.CONFIG} was edited: this run has {name} = {expected}.")
