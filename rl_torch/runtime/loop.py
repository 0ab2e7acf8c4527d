"""The interaction loop, for one environment or many: act, observe, choose the next action, update.

Both engines run this source. It never calls a user's environment or policy: it returns a status, the host
does that work, and the next call continues from `phase`.
"""

import math

from rl_torch.core.structs import Flag, Integer, StaticFlag, Struct, StructList
from rl_torch.core.transition import NO_ACTION
from rl_torch.core.vectors import copy
from rl_torch.methods.learner import Learner
from rl_torch.runtime.actors import Actor
from rl_torch.runtime.compiled_source import CompiledSource
from rl_torch.runtime.progress import EnvState, Progress

IDLE, OBSERVED, PREPARED = range(3)  # the phases
DONE, NEEDS_RESET, NEEDS_STEP, NEEDS_ACTIONS, NEEDS_CAPACITY = range(5)  # the statuses


class Loop(Struct):
    """In each round, the active environments either all reset or all step."""

    phase = Integer()
    is_reset = Flag()  # whether this round resets
    reset_count = Integer()  # of the environments that the next round resets
    active_count = Integer()
    control = Flag()
    is_open = Flag()  # whether the learner may hold updates that Python cannot see yet
    needs_capacity = Flag()
    resets_in_next_step = Flag()
    is_vector_env = StaticFlag()  # which resets at once, and not before the next step
    has_instances = StaticFlag()  # whether it has several environments
    reset_is_python, step_is_python, actor_is_python = StaticFlag(), StaticFlag(), StaticFlag()
    learner: Learner
    actor: Actor
    source: CompiledSource

    def __init__(self, states: StructList[EnvState], progress: Progress) -> None:
        self.states, self.progress = states, progress
        self.has_instances, self.reset_count = len(states) > 1, len(states)

    def run(self) -> int:
        """Runs until the progress is due, or until it needs the host. Returns the status."""
        while True:
            if self.phase == IDLE:
                if self.needs_capacity:
                    return self.return_to_host(NEEDS_CAPACITY)
                if self.progress.is_due() and not (self.reset_count and self.is_vector_env):
                    return self.return_to_host(DONE)
                self.start_round()
                if self.is_reset:
                    if self.reset_is_python:  # a compiled environment's is built-in, and reads no weights
                        return self.return_to_host(NEEDS_RESET) if self.step_is_python else NEEDS_RESET
                    self.source.reset()
                else:
                    if self.step_is_python:
                        return self.return_to_host(NEEDS_STEP)
                    self.source.step()
            if not self.is_open:
                self.is_open = True
                self.learner.open()
            if self.phase == OBSERVED:
                self.process_observations()
                if self.actor_is_python:
                    return self.return_to_host(NEEDS_ACTIONS)
            self.finish_round()

    def return_to_host(self, status: int) -> int:
        if self.is_open:
            self.is_open = False
            self.learner.close()
        return status

    def get_env_count(self) -> int:
        return len(self.states) if self.has_instances else 1

    def is_active(self, index: int) -> bool:
        return not self.is_vector_env or self.states[index].transition.is_active

    def start_round(self) -> None:
        """Decides which environments are active, and makes each one's next observation its current one."""
        is_reset, active_count, reset_count = self.reset_count > 0, 0, 0
        for index in range(self.get_env_count()):
            state = self.states[index]
            t = state.transition
            t.is_active = is_active = state.needs_reset if is_reset else state.in_episode
            active_count += is_active
            if not is_active:
                if not is_reset:  # so it spends this step on its reset
                    state.needs_reset, reset_count = True, reset_count + 1
            elif is_reset:
                t.is_reset, t.terminated, t.discount = True, False, 1.0
            else:
                copy(t.obs, t.next_obs)
                t.action, t.greedy, t.ratio = t.next_action, t.next_greedy, t.next_ratio
                t.is_reset, t.previous_discount = False, t.discount
        self.is_reset, self.active_count, self.reset_count = is_reset, active_count, reset_count
        self.phase = OBSERVED

    def process_observations(self) -> None:
        if not self.is_reset:
            self.progress.steps += self.active_count
        if self.has_instances:
            self.learner.track_all()
        if self.actor_is_python:
            for index in range(self.get_env_count()):
                if self.is_active(index):
                    self.learner.process_observation(index)
        self.phase = PREPARED

    def choose_action(self, index: int) -> None:
        t = self.states[index].transition
        if t.is_reset or not (t.terminated or (t.truncated and not self.control)):
            self.actor.choose_action(index)
        else:
            t.next_action, t.next_ratio = NO_ACTION, 1.0

    def finish_round(self) -> None:
        for index in range(self.get_env_count()):
            if self.is_active(index):
                if not self.actor_is_python:  # one at a time, while its forward pass is in the cache
                    self.learner.process_observation(index)
                    self.choose_action(index)
                if not self.is_reset:
                    self.needs_capacity = self.learner.learn(index)
        if self.has_instances and not self.is_reset:
            self.learner.finish_step()
        for index in range(self.get_env_count()):
            if self.is_active(index):
                self.record_transition(self.states[index])
        self.phase = IDLE

    def record_transition(self, state: EnvState) -> None:
        t, progress = state.transition, self.progress
        if t.is_reset:
            state.in_episode, state.needs_reset = True, False
            state.episode_return, state.episode_length = 0.0, 0
            return
        state.episode_return += t.reward
        state.episode_length += 1
        progress.total_reward += t.reward
        if not math.isnan(t.error):
            progress.updates += 1
            progress.total_error += abs(t.error)
        if t.terminated or t.truncated:
            progress.record_episode(state.episode_return, state.episode_length, not t.terminated)
            state.in_episode, state.needs_reset = False, not self.resets_in_next_step
            self.reset_count += state.needs_reset
