"""The base class of methods: what users call, around the rule."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_torch.backends.backend import Backend
from rl_torch.backends.estimator import Estimator
from rl_torch.backends.selection import BackendSelector, UnbuiltOps
from rl_torch.core import validation
from rl_torch.core.arguments import is_batch, select_env
from rl_torch.core.ops import DivergenceDetector, Ops
from rl_torch.core.spaces import Layout
from rl_torch.core.transition import NO_ACTION, TransitionBuffer
from rl_torch.methods import method_state
from rl_torch.methods.instances import Instances
from rl_torch.methods.learner import Learner
from rl_torch.methods.rule import Rule
from rl_torch.methods.step_validator import StepValidator
from rl_torch.methods.vector_step import VectorStep, check_batch


class Method(Rule):
    """Trains `head` by stepping `optimizer`.

    `bootstrap` chooses the next value of an action-value head: that of the next action ("sarsa"), the mean
    under the policy ("expected"), or the largest ("max": Q-learning, with Watkins's cut). `engine` is "auto",
    "compiled" or "autograd"; "auto" compiles whatever runs none of your own code.
    """

    episode_attributes: ClassVar[tuple[str, ...]] = ()  # which a vector run keeps for each environment
    _is_shareable: ClassVar = True  # between the environments of a vector run
    main_estimator: Estimator
    backend_selector: BackendSelector
    instances: Instances
    _validator: StepValidator | None
    _vector_step: VectorStep | None
    _step_cache: list[Any]  # the backend that `step` used last, and the validator as that backend runs it

    def __init__(
        self,
        head: nn.Module,
        optimizer: Optimizer,
        *,
        gamma: float,
        bootstrap: str = "sarsa",
        engine: str = "auto",
    ) -> None:
        self.gamma, self.bootstrap = gamma, bootstrap
        self.current_transition = TransitionBuffer()
        self.main_estimator = Estimator("head", head, optimizer, DivergenceDetector())
        self.backend_selector = BackendSelector(self, {"ops": self.main_estimator}, engine)
        self.instances, self._validator, self._vector_step = Instances(self), None, None
        self._step_cache = [None, None]
        self.prepare_build()

    def register_head(self, name: str, module: nn.Module, optimizer: Optimizer | None = None) -> Ops:
        """Adds a head, such as a target network. Assign the result, its ops, to an attribute of `self`.

        `name` is its key in `state_dict()`. It has a trace of its own, which each episode's end clears.
        With no `optimizer`, only `copy_weights` changes it.
        """
        estimators = self.backend_selector.estimators.values()
        if name in method_state.KEYS or any(estimator.name == name for estimator in estimators):
            raise ValueError(f"name={name!r} is already a key of {type(self).__name__}.state_dict().")
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, got {type(module).__name__}.")
        optimizer = torch.optim.SGD(module.parameters(), lr=0.0) if optimizer is None else optimizer
        estimator = Estimator(name, module, optimizer, self.main_estimator.divergence_detector)
        estimator.set_instance_count(self.main_estimator.instance_count)
        self._forget_inputs()  # so that the next observation is tried on it
        return self.backend_selector.add_estimator(estimator)

    @property
    def head(self) -> nn.Module:
        return self.main_estimator.head

    @property
    def optimizer(self) -> Optimizer:
        return self.main_estimator.optimizer

    @property
    def engine(self) -> str:
        """The engine that is running: "compiled" or "autograd"."""
        return self.backend_selector.name

    @property
    def traces(self) -> dict[str, Tensor]:
        """Each parameter's trace, by name, for reading. Vector environments add a leading axis."""
        traces = self.main_estimator.get_traces()
        return {name: z[None] for name, z in traces.items()} if len(self.instances.rows) == 1 else traces

    def step(
        self,
        obs: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        action: Any = None,
        next_action: Any = None,
        next_probs: Any = None,
        ratio: Any = 1.0,
        next_ratio: Any = 1.0,
        mask: Any = None,
        next_mask: Any = None,
        discount: Any = 1.0,
        autoreset: Any = "next_step",
        final_obs: Any = None,
    ) -> float | None:
        """Learns from one transition. Returns the mean error of the updates made, or None if none was.

        With `action`, the head gives action values. Then "sarsa" needs `next_action`, and "expected" the
        policy's `next_probs`; "max" takes the allowed actions as `mask` and `next_mask`. Off-policy, `ratio`
        is π(action) / b(action), and "sarsa" also needs `next_ratio`. `discount` multiplies γ for this step.

        Given arrays from a vector environment, it learns from them all. `autoreset` is that environment's
        mode; under "same_step", pass `info.get("final_obs")` as `final_obs`.
        """
        options = truncated, action, next_action, next_probs, ratio, next_ratio, mask, next_mask, discount
        selector = self.backend_selector
        with selector.lock:
            if type(terminated) is not bool:
                if is_batch(terminated) and is_batch(reward):
                    batches = reward, terminated, *options
                    return self._step_vector(obs, next_obs, autoreset, final_obs, batches)
                terminated = validation.read_flag("terminated", terminated)
            if self.instances.rows:
                self.instances.resize(0)
            validator = self._validator
            if validator is None or not (
                validator.read_observation(obs, 0) and (terminated or validator.read_observation(next_obs, 1))
            ):
                validator = self.adapt_to_observations(obs, None if terminated else next_obs)
            numbers = validator.read_arguments(reward, terminated, options)
            backend, cache = selector.get_backend(), self._step_cache
            if cache[0] is not backend:
                validator.learner = backend.learner
                cache[:] = backend, backend.compile_methods(validator, "process_transition")
            compiled_validator: StepValidator = cache[1]
            contents = self._suspend_transition() if selector.is_in_loop else None
            try:
                error = compiled_validator.process_transition(*numbers)
                if error != error and validator.needs_host:
                    validator.prepare_retry()
                    error = compiled_validator.process_transition(*numbers)
            except BaseException:
                backend.compile_methods(backend.learner, "close").close()
                raise
            finally:
                if contents:
                    self.current_transition.set_contents(contents)
            backend.recover_moved_tensors()
        return None if error != error else error

    def _step_vector(self, obs: Any, next_obs: Any, autoreset: Any, final_obs: Any, batches: Any) -> Any:
        env_count = len(batches[1])  # of `terminated`
        obs, next_obs = check_batch("obs", obs, env_count), check_batch("next_obs", next_obs, env_count)
        if len(self.instances.rows) != env_count:
            self.instances.resize(0)
            self._validator = None
        if self._validator is None:
            self.adapt_to_observations(select_env(obs, 0))
        if len(self.instances.rows) != env_count:
            self.instances.resize(env_count)
        if self._vector_step is None or len(self._vector_step.validators) != env_count:
            self._vector_step = VectorStep(self, env_count)
        return self._vector_step.step(obs, next_obs, autoreset, final_obs, batches)

    def _suspend_transition(self) -> list[Any]:
        """For a call from an environment or a policy. Returns what the loop has in the buffer."""
        contents, self.current_transition.next_action = self.current_transition.get_contents(), NO_ACTION
        return contents

    def _forget_inputs(self) -> None:
        self._validator = self._vector_step = self.main_estimator.inputs = None

    def is_adapted_to(self, layout: Layout) -> bool:
        inputs = self.main_estimator.inputs
        return bool(inputs and self._validator and inputs.layout.structure == layout.structure)

    def adapt_to_observations(self, obs: Any, next_obs: Any = None) -> StepValidator:
        """Prepares for observations like these, if the head takes them."""
        layout = Layout(obs)
        if next_obs is not None and not layout.accepts_layout(other := Layout(next_obs)):
            if not other.accepts_layout(layout):
                raise ValueError(f"obs has shape {layout.shape}, but next_obs has shape {other.shape}.")
            layout = other
        if not np.isfinite(layout.flat).all():
            raise ValueError(f"obs must be finite, got {layout.flat}.")
        estimators = self.backend_selector.estimators.values()
        results = [estimator.infer_inputs(layout) for estimator in estimators]
        sizes, transition = (layout.size, results[0][1].numel()), self.current_transition
        if sizes != (obs_size := len(transition.obs), len(transition.mask)):
            if self.instances.is_in_episode():
                raise ValueError(f"obs has {layout.size} numbers, but this episode's had {obs_size}.")
            self.instances.set_rows([])
            self._allocate_arrays(*sizes)
        self.backend_selector.discard_backend()
        for estimator, (inputs, output) in zip(estimators, results, strict=True):
            estimator.inputs, estimator.n_outputs = inputs, output.numel()
            estimator.gives_state_values = output.ndim < 2 and output.numel() == 1
        self.current_transition.is_discrete = layout.is_discrete
        detector = self.main_estimator.divergence_detector
        if not detector.has_learned:
            magnitudes = (p.detach().abs().max().item() for p in self.head.parameters() if p.numel())
            detector.initial_magnitude = max(filter(math.isfinite, [0.0, *magnitudes]))
        self._validator, self._vector_step = StepValidator(self, self.main_estimator), None
        self._validator.read_observation(obs, 0)
        self._validator.read_observation(obs if next_obs is None else next_obs, 1)
        return self._validator

    def _allocate_arrays(self, obs_size: int, n_actions: int) -> None:
        """Makes the arrays whose sizes depend on the task."""
        self.current_transition = TransitionBuffer(obs_size, n_actions)

    def create_learner(self, backend: Backend) -> Learner:
        return Learner(self, backend, self.instances.rows)

    def _check_weight_count(self, array: Any) -> None:
        """For methods with state of their own for each weight, which kernels index without a bounds check."""
        if (count := self.main_estimator.get_dtype_reference().numel()) != len(array):
            raise ValueError(
                f"The head now has {count} weights, but {type(self).__name__} began with {len(array)}. "
                "Make a new method for it."
            )

    def reset(self) -> None:
        """Abandons the episode: clears the traces and drops the pending updates."""
        with (selector := self.backend_selector).lock:
            is_vector = len(self.instances.rows) > 1
            if self.instances.rows:
                self.instances.set_rows([])
            if self.episode_length and (is_vector or self.main_estimator.inputs is None):  # avoids a build
                for name, estimator in selector.estimators.items():
                    vars(self)[name] = UnbuiltOps(estimator)
                for name in selector.estimators.keys() - {"ops"}:
                    getattr(self, name).clear()
                self.end_episode()
                self.episode_length, self.discounted_rewards = 0, 0.0
            elif self.episode_length:
                backend = selector.get_backend()
                backend.compile_methods(backend.learner, "abandon_episode").abandon_episode()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that is needed to continue bit for bit: heads, optimizers and your attributes."""
        with self.backend_selector.lock:
            return method_state.save_state(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Raises ValueError, and changes nothing, if `state` is of another method, head or optimizer."""
        with self.backend_selector.lock:
            contents = self._suspend_transition() if self.backend_selector.is_in_loop else None
            try:
                method_state.load_state(self, state)
            finally:
                if contents:
                    self.current_transition.set_contents(contents)

    def __getstate__(self) -> dict[str, Any]:
        """Ops hold addresses and validators hold views, so a copy builds its own at its first step."""
        with (selector := self.backend_selector).lock:
            selector.store_state()
            state = {k: v for k, v in super().__getstate__().items() if k not in selector.estimators}
            return state | {"_validator": None, "_vector_step": None, "_step_cache": [None, None]}
