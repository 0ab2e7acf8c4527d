"""`step` on the arrays of a vector environment."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_torch.backends.backend import Backend
from rl_torch.core.arguments import convert_to_numpy, is_batch, read_autoreset_mode, select_env
from rl_torch.methods.step_validator import StepValidator

if TYPE_CHECKING:
    from rl_torch.methods.base import Method

BATCH_NAMES = ["reward", "terminated", "truncated", "action", "next_action", "next_probs"]
BATCH_NAMES += ["ratio", "next_ratio", "mask", "next_mask", "discount"]


def _split_batch(name: str, batch: Any, env_count: int) -> list[Any]:
    if not is_batch(batch):
        return [batch] * env_count
    if len(batch) != env_count:
        raise ValueError(f"{name} has {len(batch)} entries, but terminated has {env_count}.")
    batch = convert_to_numpy(batch)
    return batch.tolist() if isinstance(batch, np.ndarray) and batch.ndim == 1 else list(batch)


class VectorStep:
    """It has a validator for each environment, and learns only once all of them have accepted their part."""

    def __init__(self, method: Method, env_count: int) -> None:
        self.method = method
        self.backend: Backend | None = None
        self.observations = np.zeros((2, env_count, len(method.current_transition.obs)))
        self.validators = [StepValidator(method, method.main_estimator) for _ in range(env_count)]
        for index, validator in enumerate(self.validators):
            obs, next_obs = self.observations[:, index]
            validator.set_arrays(obs, next_obs, self.validators[0].low, self.validators[0].high)

    def step(self, obs: Any, next_obs: Any, autoreset: Any, final_obs: Any, batches: Any) -> float | None:
        """`batches` has the arguments that `BATCH_NAMES` lists."""
        mode, instances = read_autoreset_mode(autoreset), self.method.instances
        named_batches = zip(BATCH_NAMES, batches, strict=True)
        columns = [_split_batch(name, batch, len(self.validators)) for name, batch in named_batches]
        rows = list(zip(*columns, strict=True))
        has_ended, arguments = [bool(row[1] or row[2]) for row in rows], {}
        for index, (reward, terminated, *options) in enumerate(rows):
            validator = self.validators[index]
            if mode == "next_step" and instances.is_resetting[index]:
                # A wrapper may transform the reset's reward of 0, so the environment's own mode is trusted.
                if has_ended[index] or (reward != 0 and isinstance(autoreset, str)):
                    raise ValueError(
                        f"Environment {index} has a reward or an end right after its last episode, so it "
                        "does not reset in the next step. Pass autoreset=envs.metadata['autoreset_mode']."
                    )
                continue
            successor = select_env(obs if terminated else next_obs, index)
            if mode == "same_step" and has_ended[index] and not terminated:
                successor = None if final_obs is None else select_env(convert_to_numpy(final_obs), index)
                if successor is None:
                    raise ValueError('A truncated episode bootstraps, so pass final_obs=info["final_obs"].')
            current = select_env(obs, index)
            if not (validator.read_observation(current, 0) and validator.read_observation(successor, 1)):
                raise ValueError(f"Observation {index} differs in shape or type from the first one.")
            arguments[index] = validator.read_arguments(reward, bool(terminated), options)
        first, used = self.validators[0], self.observations[:, list(arguments)]
        if not ((first.low <= used) & (used <= first.high)).all():
            for index in arguments:
                self.validators[index].check_observations()

        self._learn(arguments)
        instances.is_resetting = has_ended
        errors = [error for index in arguments if not math.isnan(error := self.transitions[index].error)]
        return sum(errors) / len(errors) if errors else None

    def _learn(self, arguments: dict[int, tuple[Any, ...]]) -> None:
        backend = self.method.backend_selector.get_backend()
        if backend is not self.backend:
            self.backend, self.transitions = backend, backend.learner.transitions
            for validator in self.validators:
                validator.learner = backend.learner
            self.loaders = [backend.compile_methods(v, "load_transition") for v in self.validators]
            self.learner = backend.compile_methods(backend.learner, "open", "learn_all", "close")
        if backend.learner.needs_capacity:
            backend.learner.reserve_capacity()
        self.learner.open()
        try:
            for index, transition in enumerate(self.transitions):
                transition.is_active = index in arguments
                if index in arguments and backend.ops[0].evaluates_in_batches:  # for the test of greediness
                    obs, next_obs = self.observations[:, index]
                    backend.ops[0].announce_inputs(obs, arguments[index][3], next_obs)
            for index, numbers in arguments.items():
                self.loaders[index].load_transition(index, *numbers)
            if arguments:
                self.learner.learn_all()
        finally:
            self.learner.close()
        backend.recover_moved_tensors()


def check_batch(name: str, batch: Any, env_count: int) -> Any:
    """Returns the observations in `batch` as NumPy arrays."""
    batch = convert_to_numpy(batch)
    if not isinstance(batch, Mapping | tuple) and np.shape(batch)[:1] != (env_count,):
        raise ValueError(f"{name} has shape {np.shape(batch)}, but terminated is a batch of {env_count}.")
    return batch
