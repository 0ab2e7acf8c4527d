"""The part of a method that both engines run."""

import math
from typing import ClassVar

from rl_torch.core import structs
from rl_torch.core.ops import Ops
from rl_torch.core.structs import EnumField, Flag, FloatArray, Integer, Number, Real, StaticFlag, Struct
from rl_torch.core.transition import Transition, TransitionBuffer
from rl_torch.core.vectors import dot, find_maximum

type Names = tuple[str, ...]


class Rule(Struct):
    """A subclass defines `update`, from the small methods here and the operations of `self.ops`.

    The names that begin with an underscore are what `Learner` uses beside those.
    """

    _updates_at_once: ClassVar = False  # whether `update` evaluates both of a transition's observations
    _tracks_statistics: ClassVar = True
    _unused_hooks: ClassVar[dict[str, str]] = {}  # the inherited ones that `update` never calls, and why
    # Each environment has these to itself, and those that the subclasses list. All else is shared.
    _per_instance_names: ClassVar[Names] = ("current_transition", "episode_length", "discounted_rewards")
    gamma = Number(0, 1)
    bootstrap = EnumField("sarsa", "expected", "max")
    control = Flag()  # whether the head gives action values
    episode_length = Integer()
    discounted_rewards = Real()
    _is_vector = StaticFlag()
    _overrides_reward = StaticFlag()
    _overrides_target = StaticFlag()  # or `update`, so that the built-in code may never read the reward
    _is_reward_untracked = Flag()
    ops: Ops
    current_transition: TransitionBuffer

    def update(self, t: Transition) -> float | None:
        """Learns from `t`. Returns the mean error of the updates made, or None if there were none."""
        raise NotImplementedError

    def reward(self, t: Transition) -> float:
        """The reward that is learned from."""
        return t.reward

    def get_discount(self, t: Transition) -> float:
        """The factor on whatever follows `t`: γ times the transition's own discount."""
        return self.gamma * t.discount

    def next_value(self, t: Transition) -> float:
        """The estimate to bootstrap from. A truncated episode has no terminal state, and so still has one."""
        if t.terminated:
            return 0.0
        if not self.control:
            return self.ops.value(t.next_obs, 0)
        if self.bootstrap == "sarsa":
            return t.next_ratio * self.ops.value(t.next_obs, t.next_action)
        values = self.ops.values(t.next_obs)
        return find_maximum(values, t.next_mask) if self.bootstrap == "max" else dot(values, t.next_probs)

    def get_next_value_derivative(self, t: Transition, action: int) -> float:
        """The derivative of `next_value(t)` by the value of `action` at `t.next_obs`."""
        if t.terminated:
            return 0.0
        if not self.control:
            return 1.0
        if self.bootstrap == "sarsa":
            return t.next_ratio if action == t.next_action else 0.0
        if self.bootstrap == "expected":
            return float(t.next_probs[action])
        values, ties = self.ops.values(t.next_obs), 0.0
        largest = find_maximum(values, t.next_mask)
        for other in range(len(values)):
            ties += t.next_mask[other] * (values[other] == largest)
        return float(t.next_mask[action] * (values[action] == largest) / ties)

    def get_trace_coefficient(self, t: Transition) -> float:
        """The factor on the trace's decay for `t.action`: its importance ratio, or 0 at Watkins's cut."""
        return t.ratio if t.greedy else 0.0

    def weight(self, t: Transition) -> float:
        """How much the update of `t` itself counts. An action value takes its own action as given."""
        return 1.0 if self.control else t.ratio

    def check(self, t: Transition) -> None:
        """Raises where the method is undefined."""

    def end_episode(self) -> None:
        """Resets what belongs to one episode. An override calls `super().end_episode()`."""
        self.ops.clear()

    def overrides(self, name: str) -> bool:
        """Whether the user's code defines the function `name`."""
        return hasattr(self, name) and (name in vars(self) or not structs.is_builtin(getattr(self, name)))

    def prepare_build(self) -> None:
        """Runs in Python before a backend is built, to validate and record what a user may have changed."""
        self._overrides_reward = self.overrides("reward")
        self._overrides_target = self.overrides("target") or self.overrides("update")
        class_name = type(self).__name__
        for name, reason in self._unused_hooks.items():
            if self.overrides(name) and not self.overrides("update"):
                raise TypeError(f"{class_name} overrides {name}, which would have no effect: {reason}.")

    def _read_reward(self, t: Transition) -> float:
        """`reward(t)`, for targets. The statistics follow an override without calling it again."""
        if not self._overrides_reward:
            return t.reward
        reward = self.reward(t)
        self.ops.divergence_detector.record_reward(reward, self.gamma, self.episode_length)
        if self._is_reward_untracked:
            self._is_reward_untracked = False
            self._add_reward(reward)
            if not self._is_vector:  # where the scale must stay as it is until all have learned
                self.ops.track_return(self.discounted_rewards)
        return reward

    def _add_reward(self, reward: float) -> None:
        discount = self.gamma * self.current_transition.previous_discount
        self.discounted_rewards = discount * self.discounted_rewards + reward

    def _prepare_update(self, t: Transition) -> None:
        """Sets what the operations of a user's `update` depend on."""
        self.ops.trace_decay_rate = math.nan
        if self._overrides_reward and self._is_reward_untracked:
            self._read_reward(t)

    def _predict_update(self) -> tuple[FloatArray, int]:
        """The observation and the action whose estimate the next update probably changes."""
        return self.current_transition.obs, self.current_transition.action

    def _continue_update(self) -> float:
        """Makes one of the updates that `update` left pending in a vector run. Returns its error."""
        return 0.0

    def _commit_update(self) -> None:
        """Called in a vector run when the mean of the staged updates is applied."""

    def _needs_capacity(self) -> bool:
        return False
