"""Gives a rule its transitions: one from each active environment per step. `step` and `train` both use it."""

import math

from rl_torch.backends.backend import Backend
from rl_torch.backends.instances import Rows
from rl_torch.core.structs import Flag, Integer, StaticFlag, Struct, StructList
from rl_torch.core.vectors import copy
from rl_torch.methods.rule import Rule


class Learner(Struct):
    """With several instances, a step has three phases: `track_all`, `learn` for each, and `finish_step`.

    A plain run has one instance, whose update takes effect at once. Between `close` and `open`, the rule's
    per-instance attributes are those of instance 0.
    """

    is_vector = StaticFlag()
    instance = Integer()
    has_statistics = Flag()
    needs_capacity = Flag()  # whether the host must call `reserve_capacity` before the next step

    def __init__(self, rule: Rule, backend: Backend, rows: Rows) -> None:
        self.rule, self.head_ops, self._backend, self._rows = rule, backend.ops, backend, rows
        self.other_ops, self.is_vector = backend.ops[1:], len(rows) > 1
        rule._is_vector = self.is_vector
        other_transitions = (row["current_transition"] for row in rows[1:])
        self.transitions = StructList([rule.current_transition, *other_transitions])
        self.has_statistics = rule.ops.normalizes or rule.ops.scales_rewards
        if self.is_vector:
            self.table = backend.create_table(rule, rows)
        self.reserve_capacity()

    def reserve_capacity(self) -> None:
        """Grows the windows, since kernels do not allocate."""
        if "window" in self.rule._per_instance_names:
            for attributes in (vars(self.rule), *self._rows[1:]):
                if (window := attributes["window"]).is_nearly_full():
                    window.grow()
                    self._backend.update_links(window)
        self.needs_capacity = False

    def open(self) -> None:
        for ops in self.head_ops:
            ops.open()

    def close(self) -> None:
        self.select_instance(0)
        for ops in self.head_ops:
            ops.close()
            if self.is_vector:  # an exception may have interrupted a step
                ops.discard_updates()

    def select_instance(self, index: int) -> None:
        if self.is_vector and index != self.instance:
            self.table.save(self.instance)
            self.table.load(index)
            for ops in self.head_ops:
                ops.select_instance(self.instance, index)
            self.instance = index

    def update_statistics(self) -> None:
        """Updates the head's statistics with what the selected instance has just observed."""
        rule = self.rule
        if rule._tracks_statistics:
            t = rule.current_transition
            if t.has_untracked_obs:
                t.has_untracked_obs = False
                rule.ops.track_observation(t.obs)
            if not t.terminated:
                rule.ops.track_observation(t.next_obs)
            if not rule._overrides_reward and not t.is_reset:  # an override may need the next action
                rule._add_reward(t.reward)
                rule.ops.track_return(rule.discounted_rewards)

    def announce_inputs(self, index: int) -> None:
        """Tells ops that evaluate in batches what an instance is about to need."""
        if self.rule.ops.evaluates_in_batches:
            t = self.transitions[index]
            obs, action = t.obs, t.action
            if not self.rule._updates_at_once:
                self.select_instance(index)
                obs, action = self.rule._predict_update()
            for ops in self.head_ops:
                ops.announce_inputs(obs, action, t.next_obs)

    def flush_statistics(self) -> None:
        for ops in self.head_ops:
            if ops.evaluates_in_batches:
                ops.flush_statistics()

    def track_all(self) -> None:
        """The first phase of a vector step, so that every instance learns under the same statistics."""
        has_statistics = self.has_statistics
        count = len(self.transitions) if self.rule.ops.evaluates_in_batches or has_statistics else 0
        for index in range(count):
            if self.transitions[index].is_active:
                if has_statistics:
                    self.select_instance(index)
                    self.update_statistics()
                self.announce_inputs(index)
        self.flush_statistics()

    def prepare_instance(self, index: int) -> None:
        if self.is_vector:
            self.select_instance(index)
        else:
            self.update_statistics()
        if self.rule._updates_at_once:
            t = self.rule.current_transition
            if self.is_vector:
                if not t.is_reset:
                    self.rule.ops.prefetch_values(self.transitions, index)  # type: ignore[attr-defined]
            elif not (t.terminated or t.is_reset):
                self.rule.ops.expect(t.obs, t.next_obs)

    def process_observation(self, index: int) -> None:
        """Computes what the policy needs of the new observation of an instance."""
        self.prepare_instance(index)
        t = self.rule.current_transition
        if t.needs_values and not t.terminated:
            copy(t.next_values, self.rule.ops.values(t.next_obs))

    def learn(self, index: int) -> bool:
        """Runs the rule on the current transition of an instance. Returns `needs_capacity`."""
        self.select_instance(index)
        rule = self.rule
        buffer = rule.current_transition
        t = buffer.get_transition()
        rule.check(t)
        rule.episode_length += 1
        rule.ops.divergence_detector.record_reward(t.reward, rule.gamma, rule.episode_length)
        if rule._overrides_reward or rule._overrides_target:
            rule._is_reward_untracked = rule.ops.scales_rewards
            rule._prepare_update(t)
        error = rule.update(t)
        if error is None:
            buffer.error = math.nan
        else:
            buffer.error = error + 0.0
        if rule._needs_capacity():
            self.needs_capacity = True
        if self.is_vector:
            buffer.update_count = 1
        elif t.ends_episode:
            self.restart_episode()
        return self.needs_capacity

    def learn_all(self) -> None:
        """A whole step, on transitions whose next actions are already chosen."""
        if self.is_vector:
            self.track_all()
        for index in range(len(self.transitions) if self.is_vector else 1):
            if not self.is_vector or self.transitions[index].is_active:
                self.prepare_instance(index)
                self.learn(index)
        if self.is_vector:
            self.finish_step()

    def finish_step(self) -> None:
        """The last phase of a vector step. A forward view may need many rounds, each with its own commit."""
        rule = self.rule
        while self.commit_round():
            for index in range(len(self.transitions)):
                t = self.transitions[index]
                if t.pending_count:
                    self.select_instance(index)
                    t.pending_count, t.update_count = t.pending_count - 1, t.update_count + 1
                    t.error += (rule._continue_update() - t.error) / t.update_count
        for index in range(len(self.transitions)):
            t = self.transitions[index]
            if rule._overrides_reward and t.is_active:
                self.select_instance(index)
                rule.ops.track_return(rule.discounted_rewards)
            if t.is_active and (t.terminated or t.truncated):
                self.select_instance(index)
                self.restart_episode()
        self.flush_statistics()

    def commit_round(self) -> bool:
        """Returns whether any instance has updates pending."""
        self.rule._commit_update()
        for ops in self.head_ops:
            ops.commit()
        is_pending = False
        for index in range(len(self.transitions)):
            if self.transitions[index].pending_count:
                is_pending = True
                self.announce_inputs(index)
        return is_pending

    def restart_episode(self) -> None:
        rule = self.rule
        rule.end_episode()
        for ops in self.other_ops:
            ops.clear()
        rule.episode_length, rule.discounted_rewards = 0, 0.0

    def abandon_episode(self) -> None:
        self.open()
        self.restart_episode()
        self.close()
