"""Connects an environment, a method and a policy to the loop, and does the loop's work on the host."""

import time
from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np

from rl_torch.backends.backend import Backend
from rl_torch.core import randomness, structs
from rl_torch.core.random_generator import RandomGenerator
from rl_torch.core.structs import CONFIGURATION_CHANGES, StructList
from rl_torch.core.transition import TransitionBuffer
from rl_torch.core.validation import MAX_WEIGHTS, check_size_limit
from rl_torch.methods import Method
from rl_torch.policies import Policy, Uniform
from rl_torch.runtime.actors import Actor, FunctionActor, SpaceSampler, is_compilable
from rl_torch.runtime.compatibility import adapt_method, check_policies
from rl_torch.runtime.compiled_source import CompiledSource, find_compiled_class
from rl_torch.runtime.gym_source import GymSource
from rl_torch.runtime.loop import DONE, NEEDS_ACTIONS, NEEDS_CAPACITY, NEEDS_RESET, NEEDS_STEP, Loop
from rl_torch.runtime.progress import EnvState, Progress
from rl_torch.runtime.step_caller import StepCaller, overrides_step
from rl_torch.runtime.vector_source import VectorSource
from rl_torch.storage import migrations
from rl_torch.storage.env_checkpointer import EnvCheckpointer, RestoreReport

POLICY_STREAM, SPACE_STREAM = 1, 2  # with the seed, these give other random numbers than the environment's
CHECK_SECONDS = 0.04  # per environment. Where no callback ran, only another thread can have changed one


class Interaction:
    """`is_resumable` keeps what `state_dict` needs. A vector run may exceed its steps by one round."""

    def __init__(
        self, env: Any, method: Method, policy: Any, target_policy: Any, seed: int, is_resumable: bool
    ) -> None:
        if not isinstance(method, Method):
            raise TypeError(f"method must be one of rl's methods, such as rl.TDLambda, got {method!r}.")
        if method.backend_selector.is_in_loop:
            raise ValueError("This method is in the middle of a step of another run. Make a second method.")
        self.env, self.method, self.seed, self.is_vector_env = env, method, seed, not isinstance(env, gym.Env)
        if self.is_vector_env:
            self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
            count = env.num_envs * sum(parameter.numel() for parameter in method.head.parameters())
            check_size_limit("weights × environments", count, MAX_WEIGHTS, "Use fewer of either.")
        else:
            self.observation_space, self.action_space = env.observation_space, env.action_space
        self._check_step_override()
        self.random_generator = RandomGenerator(np.random.default_rng([seed, POLICY_STREAM]))
        self.action_space.seed(int(np.random.default_rng([seed, SPACE_STREAM]).integers(2**31)))
        self.policy, self.target_policy = Uniform() if policy is None else policy, target_policy
        if type(self.policy) is Uniform and not isinstance(self.action_space, gym.spaces.Discrete):
            self.policy = SpaceSampler(self.action_space)
        self.layout, self.control = adapt_method(method, self.observation_space, self.action_space)
        check_policies(self)
        self.checkpointer = EnvCheckpointer(env) if is_resumable else None
        self._create_loop()
        self.compiled_source: CompiledSource | None = None
        self.next_check_time = 0.0  # until then, the environment and the policies are taken to be unchanged
        self._configuration: Any = None
        self._transition_contents: Any = None  # of the first environment, as the loop left it

    def _check_step_override(self) -> None:
        if self.is_vector_env and overrides_step(self.method):
            name = type(self.method).__name__
            raise ValueError(f"{name} overrides step, which a vector run bypasses. Override update.")

    def _create_loop(self) -> None:
        method, env = self.method, self.env
        method.reset()
        method.control, transitions = self.control, [method.current_transition]
        if self.is_vector_env:
            method.instances.resize(env.num_envs)
            transitions = method.instances.get_values("current_transition")
        elif overrides_step(method):
            transitions = [TransitionBuffer(len(transitions[0].obs), len(transitions[0].mask))]
        self.states = StructList(EnvState(t, self.action_space, self.control) for t in transitions)
        self.progress = Progress(len(transitions))
        self.loop = Loop(self.states, self.progress)
        self.loop.control, self.loop.is_vector_env = self.control, self.is_vector_env
        stepped_env: Any = self.checkpointer or env
        self.source: GymSource | VectorSource
        if self.is_vector_env:
            self.source = VectorSource(env, stepped_env, self.states, self.layout)
            self.loop.resets_in_next_step = self.source.mode == "next_step"
        else:
            self.source = GymSource(stepped_env, self.states[0], self.layout, self.action_space)
        self.source.set_seed(self.seed, 0)

    # Configuration

    def configure_loop(self) -> None:
        """Connects the loop's parts, again if the backend, the policies or the environment have changed."""
        method, selector = self.method, self.method.backend_selector
        with selector.lock:
            self._check_step_override()
            if self.is_vector_env:
                method.instances.adopt_transitions([state.transition for state in self.states])
            backend, calls_step = selector.get_backend(), overrides_step(method)
            policies = [policy for policy in (self.policy, self.target_policy) if policy is not None]
            is_builtin = all(map(is_compilable, policies))
            is_compiled = backend.name == "compiled" and not calls_step and is_builtin
            compiled_class = find_compiled_class(self.env) if is_compiled else None
            tests_greediness = method.bootstrap == "max"
            needs_values = tests_greediness or any(isinstance(p, Policy) and p.needs_values for p in policies)
            for state in self.states:
                state.transition.needs_values = needs_values
            policy_parts = [(getattr(p, "schedule", None), id(getattr(p, "rows", None))) for p in policies]
            configuration = (backend, compiled_class, calls_step, is_builtin, policy_parts)
            compiled_envs = self.compiled_source.envs if self.compiled_source else ()
            if configuration != self._configuration or not all(env.is_current() for env in compiled_envs):
                self._connect_parts(backend, compiled_class, calls_step, is_builtin)
                self._configuration = configuration
            self.actor.tests_greediness = tests_greediness
            self.next_check_time = time.monotonic() + CHECK_SECONDS * len(self.states)

    def _connect_parts(self, backend: Backend, env_class: Any, calls_step: bool, is_builtin: bool) -> None:
        """`is_builtin` means that the policies run none of the user's code."""
        loop: Any = self.loop  # whose parts are compiled forms of the declared types
        source = self.compiled_source = env_class and CompiledSource(self.env, env_class, self.states)
        compile_methods: Any = (lambda part, *names: part) if calls_step else backend.compile_methods
        learner = StepCaller(self.method, self.states[0], self.layout) if calls_step else backend.learner
        names = ("track_all", "finish_step") if loop.has_instances else ()
        loop.learner = compile_methods(learner, "open", "close", "process_observation", "learn", *names)
        self.actor = Actor(self) if isinstance(self.policy, Policy) else FunctionActor(self)
        loop.actor_is_python, loop.step_is_python = not is_builtin, source is None
        loop.reset_is_python = source is None or source.envs[0].resets_in_python
        source_names = ("step",) if loop.reset_is_python else ("step", "reset")
        loop.source = source and compile_methods(source, *source_names)
        loop.actor = compile_methods(self.actor, "choose_action") if is_builtin else None
        run = compile_methods(loop, "run").run
        self._run_loop = getattr(run, "call", run)
        loop.actor = loop.actor or self.actor  # for the host, once the compiled loop has its type

    # Running

    def run_chunk(self) -> None:
        """Runs until the progress is due."""
        selector, transition = self.method.backend_selector, self.states[0].transition
        with selector.lock:
            self._restore_transition()
            selector.is_in_loop = transition is self.method.current_transition
            try:
                is_check_due = time.monotonic() >= self.next_check_time
                if is_check_due or selector.get_backend() is not self._configuration[0]:
                    self.configure_loop()
                while not self._run_while_valid():
                    self.configure_loop()
            finally:
                selector.is_in_loop = False
            self._transition_contents = transition.get_contents()

    def _restore_transition(self) -> None:
        """A callback that steps or loads the method overwrites the transition that they share."""
        if self._transition_contents is not None:
            self.states[0].transition.set_contents(self._transition_contents)

    def _run_while_valid(self) -> bool:
        """Returns False in mid-step, if a user's code has invalidated the configuration."""
        source = self.compiled_source
        if source:
            if self.source.seed is not None:  # only the real environment can seed its generator
                self.loop.start_round()
                self.source.reset()
            source.read_envs()
        try:
            is_done = self._serve_loop()
        finally:
            self.loop.return_to_host(DONE)
            if source:
                source.write_envs()
        if self.checkpointer and source:
            self.checkpointer.discard_recording()  # it recorded none of these steps
        elif self.checkpointer:
            self.checkpointer.limit_memory()
        return is_done

    def _serve_loop(self) -> bool:
        backend: Backend = self._configuration[0]
        selector, run_loop = self.method.backend_selector, self._run_loop
        handlers = {
            NEEDS_RESET: (self.compiled_source or self.source).reset,
            NEEDS_STEP: self.source.step,
            NEEDS_ACTIONS: self._choose_actions,
            NEEDS_CAPACITY: self._reserve_capacity,
        }
        lock, change_count = selector.lock, CONFIGURATION_CHANGES[0]
        while status := run_loop():
            backend.recover_moved_tensors()
            lock.release()  # a user's code may wait for a thread that uses the method
            try:
                handlers[status]()
            finally:
                lock.acquire()
            is_replaced = selector.backend is not backend
            if is_replaced or backend.is_stale() or CONFIGURATION_CHANGES[0] != change_count:
                return False
        backend.recover_moved_tensors()
        return True

    def _choose_actions(self) -> None:
        for index, state in enumerate(self.states):
            if state.transition.is_active:
                self.loop.choose_action(index)

    def _reserve_capacity(self) -> None:
        with self.method.backend_selector.lock:
            self._configuration[0].learner.reserve_capacity()
        self.loop.needs_capacity = False

    # Checkpoints

    def get_action_generators(self) -> dict[str, randomness.Generator]:
        owners = {"policy": self.policy, "target": self.target_policy, "space": self.action_space}
        return randomness.find_generators({"stream": self.random_generator.generator, **owners})

    def start_checkpointer(self) -> EnvCheckpointer:
        assert self.checkpointer is not None
        estimators = self.method.backend_selector.estimators.values()
        saved_with_method: list[Any] = [self.method, *(estimator.optimizer for estimator in estimators)]
        for head in (estimator.head for estimator in estimators):
            saved_with_method += [*head.modules(), *head.parameters(), *head.buffers()]
        policies = {"policy": self.policy, "target_policy": self.target_policy}
        self.checkpointer.start_tracking(policies, saved_with_method)
        return self.checkpointer

    def state_dict(self) -> dict[str, Any]:
        assert self.checkpointer is not None
        self._restore_transition()
        self.checkpointer.pending_actions[:] = [state.host.action for state in self.states]
        generator_states = randomness.get_generator_states({"stream": self.random_generator.generator})
        return {
            "seed": self.seed,
            "generators": randomness.pack_numpy(generator_states),
            "progress": structs.get_state(self.progress),
            "env": self.checkpointer.state_dict(),
            "has_begun": self.source.seed is None,
            "states": list(map(self._save_env_state, self.states)),
        }

    def _save_env_state(self, state: EnvState) -> dict[str, Any]:
        episode = structs.get_state(state, ("mask", "values", "target_probs"))
        transition = structs.get_state(state.transition)
        return {"episode": episode, "transition": transition, "action_index": state.action_index}

    def load_state_dict(self, saved: dict[str, Any], skipped_paths: Collection[str]) -> RestoreReport:
        checkpointer, self.seed = self.checkpointer, saved["seed"]
        assert checkpointer is not None
        structs.set_state(self.progress, saved["progress"])
        if "format_1" in saved["env"]:
            report = migrations.restore_interaction(checkpointer, saved, (self.policy, self.target_policy))
        else:
            # Not the run's seed, so that generators that cannot be restored do not repeat its first episodes.
            reset_seed = randomness.derive_seed(self.seed, self.progress.steps) // len(self.states)
            report = checkpointer.load_state_dict(saved["env"], reset_seed, skipped_paths)
        generator_states = randomness.unpack_numpy(saved["generators"])
        randomness.set_generator_states(self.get_action_generators(), generator_states)
        self.source.set_seed(self.seed, self.progress.steps)
        if not (saved["has_begun"] and report.continues_episode):
            self.method.reset()
            return report
        actions = checkpointer.pending_actions
        for state, row, action in zip(self.states, saved["states"], actions, strict=True):
            structs.set_state(state, row["episode"])
            structs.set_state(state.transition, row["transition"])
            state.action_index, state.host.action = row["action_index"], action
            state.needs_reset = not (state.in_episode or self.loop.resets_in_next_step)
        self.source.seed, self.loop.reset_count = None, sum(state.needs_reset for state in self.states)
        return report
