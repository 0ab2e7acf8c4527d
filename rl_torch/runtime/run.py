"""Drives the loop in chunks, and does between them whatever is due."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from logging import getLogger
from typing import Any

import gymnasium as gym
import numpy as np

from rl_torch.core.errors import DivergenceError, EnvError
from rl_torch.core.randomness import seed_global_generators
from rl_torch.core.validation import check_integer
from rl_torch.methods import Method
from rl_torch.runtime.interaction import Interaction
from rl_torch.runtime.interrupts import Interrupts
from rl_torch.runtime.recording.monitor import RunMonitor
from rl_torch.runtime.recording.recorder import Logging, Recorder
from rl_torch.runtime.recording.run_state import RunState
from rl_torch.runtime.result import Result
from rl_torch.runtime.seeds import get_next_seed, record_seed
from rl_torch.storage.env_checkpointer import mark_used
from rl_torch.storage.normalization import track_statistics
from rl_torch.storage.run_directory import RunDirectory

Callback = Callable[[Result], Any]
CHUNK_SECONDS = 0.05  # Python sees Ctrl-C only between two chunks of compiled code
CHUNK_GROWTH = 16
NEVER = 2**62

_envs_in_use: set[int] = set()


class Run:
    def __init__(
        self,
        env: Any,
        method: Method,
        policy: Any,
        target_policy: Any,
        steps: int | None,
        episodes: int | None,
        seed: int | None,
        is_resumable: bool,
    ) -> None:
        if steps is None and episodes is None:
            raise ValueError("Say how long to train: give steps, episodes or both.")
        if not isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise TypeError(f"env must be an environment, such as gym.make('CartPole-v1'), got {env!r}.")
        if id(env.unwrapped) in _envs_in_use:
            raise ValueError("A run is in the middle of an episode of this environment. Make a second one.")
        self.steps = NEVER if steps is None else check_integer("steps", steps, high=NEVER)
        self.episodes = NEVER if episodes is None else check_integer("episodes", episodes, high=NEVER)
        self.is_seed_given = seed is not None
        if seed is None:
            seed = get_next_seed(method.head) if isinstance(method, Method) else 0
        seed = check_integer("seed", seed, 0, NEVER)
        self.interaction = Interaction(env, method, policy, target_policy, seed, is_resumable)
        self.method, self.progress, self.result = method, self.interaction.progress, Result()
        self.interrupts = Interrupts(self.progress)
        self.monitor = RunMonitor(self.interaction, self.result)
        self.recorder: Recorder | None = None
        self.callback: Callback | None = None
        self.progress_callback: Callback | None = None  # called after each chunk, for a progress bar
        self.every_steps, self.every_episodes = NEVER, NEVER
        self.explains_engine = False

    def set_callback(self, callback: Callback, every: int | str) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be a function of the result so far, got {callback!r}.")
        self.callback = callback
        if every == "episode":
            self.every_episodes = 1
        else:
            self.every_steps = check_integer('every, unless it is "episode",', every)

    def execute(self, is_training: bool = True) -> Result:
        with self._take_control(is_training):
            self.interaction.configure_loop()
            self._run_chunks()
        self.monitor.assess_run()
        return self.result

    def execute_in(self, run_directory: RunDirectory, logging: Logging, extras: Mapping[str, Any]) -> Result:
        with self._take_control(is_training=True), self.interrupts:
            state = RunState(self.interaction, run_directory.path, extras, self.callback, self.is_seed_given)
            self.recorder = recorder = Recorder(run_directory, state, self.result, self.monitor, logging)
            recorder.start_recording(None if self.steps == NEVER else self.steps)
            try:
                with self.interrupts.raise_immediately():
                    recorder.value_error.initialize_reference()
                    self.interaction.configure_loop()
                recorder.schedule_next_plot()
                self._run_chunks()
                recorder.finish_recording()
            except BaseException as error:
                self.result.status = self._get_failure_status(error)
                recorder.record_failure(error)
                raise
            if self.result.status != "interrupted":
                recorder.value_error.measure_final_error()
                self.monitor.assess_run()
            recorder.write_summary()
        self.interrupts.reraise()
        return self.result

    @contextlib.contextmanager
    def _take_control(self, is_training: bool) -> Iterator[None]:
        """Reserves the environment and the global generators. Training records its seed and statistics."""
        env, head = self.interaction.env, self.method.head
        statistics = track_statistics(env, head) if is_training else contextlib.nullcontext()
        _envs_in_use.add(key := id(env.unwrapped))
        try:
            with seed_global_generators(self.interaction.seed), statistics:
                yield
        finally:
            _envs_in_use.discard(key)
            if self.progress.steps and is_training:
                record_seed(head, self.interaction.seed)  # which a resumed run may have loaded
            if self.progress.steps or self.interaction.source.is_inside:
                mark_used(env, self.interaction.checkpointer)

    def _get_failure_status(self, error: BaseException) -> str:
        if not isinstance(error, Exception):
            return "interrupted"
        if isinstance(error, DivergenceError):
            return "diverged"
        return "env_error" if isinstance(error, EnvError) or self.interaction.source.is_inside else "failed"

    def _run_chunks(self) -> None:
        progress, result, recorder = self.progress, self.result, self.recorder
        self._record_engine()
        chunk_size, first_step, start_time = CHUNK_GROWTH, progress.steps, time.perf_counter()
        while progress.steps < self.steps and progress.episodes < self.episodes:
            next_call = (progress.steps // self.every_steps + 1) * self.every_steps
            next_point = recorder.get_next_point_step() if recorder else NEVER
            next_sample = self.monitor.get_next_sample_step()
            next_episode = progress.episodes + self.every_episodes
            chunk_end = progress.steps + chunk_size
            progress.until_step = min(self.steps, next_call, next_point, next_sample, chunk_end)
            progress.until_episode = min(self.episodes, next_episode)
            if self.interrupts.received:  # checked last, since a later signal shortens until_step itself
                result.status = "interrupted"
                break
            chunk_size = max(1, min(CHUNK_GROWTH * chunk_size, int(self._run_chunk() * CHUNK_SECONDS)))
            result.steps_per_second = (progress.steps - first_step) / (time.perf_counter() - start_time)
            if progress.steps >= next_sample:
                self.monitor.sample_observation()

            is_called = progress.steps >= next_call or progress.episodes >= next_episode
            callback_result = None
            if self.callback and is_called:
                callback_result, self.interaction.next_check_time = self.callback(result), 0.0
            if recorder:
                recorder.write_due_outputs(is_point=progress.steps >= next_point)
            if self.progress_callback:
                self.progress_callback(result)
            # Not any other value that a lambda happens to return.
            if callback_result is True or callback_result is np.True_:
                result.status = "stopped"
                break
        else:
            result.status = "finished"
        self._record_engine()

    def _record_engine(self) -> None:
        self.result.engine, selector = self.method.engine, self.method.backend_selector
        is_new = selector.requested == "auto" and selector.reason not in (None, selector.reported_reason)
        if self.explains_engine and is_new:
            selector.reported_reason = selector.reason
            reason = str(selector.reason).rstrip(".")
            getLogger("rl_torch").warning('engine="auto" chose autograd, which is slower: %s.', reason)

    def _run_chunk(self) -> float:
        """Runs the loop until it is due. Returns its steps per second."""
        progress, result, start_time = self.progress, self.result, time.perf_counter()
        try:
            self.interaction.run_chunk()
            return (progress.steps - result.steps) / (time.perf_counter() - start_time + 1e-9)
        except (DivergenceError, EnvError) as error:
            step = progress.steps + isinstance(error, EnvError)  # a step counts once the environment took it
            error.args = (f"At step {step:,}: {error}",)
            raise
        finally:
            first, finished = result.episodes + 1, progress.finished[: progress.n_finished]
            result.extend(finished)
            result.steps, result.total_reward, progress.n_finished = progress.steps, progress.total_reward, 0
            if self.recorder and len(finished):
                self.recorder.run_directory.add_episodes(first, finished)
