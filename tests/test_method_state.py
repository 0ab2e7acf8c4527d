"""A method's `state_dict` has all its state, and that of every release loads."""

import collections
import copy
import dataclasses
from pathlib import Path

import gymnasium as gym
import method_fixtures
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from run_support import MINIMAL_LOGGING
from support import create_episodes, create_tile_head, get_weights, step_through

import rl_torch as rl

FORMAT_1 = torch.load(Path(__file__).parent / "fixtures" / "format_1_methods.pt", weights_only=True)


@pytest.mark.parametrize("name", [name for name in method_fixtures.CASES if name != "vector optimizer"])
def test_a_state_of_format_1_continues_as_it_did_in_that_release(name):
    (method := method_fixtures.create_method(name)).load_state_dict(FORMAT_1[name]["state"])
    method_fixtures.run_steps(name, method, method_fixtures.STEPS[method_fixtures.SAVED_AT :])
    assert_allclose(get_weights(method.head), FORMAT_1[name]["final_weights"], atol=1e-12)


def test_a_vector_state_of_format_1_keeps_each_environments_optimizer_numbers():
    """Its continuation differs: in that release, each step size depended on all the current gradients."""
    saved = FORMAT_1["vector optimizer"]["state"]
    (method := method_fixtures.create_method("vector optimizer")).load_state_dict(saved)
    state = method.state_dict()
    for actual, expected in zip(
        [state["optimizer"]["numbers"], *state["optimizer_rows"]],
        saved["vector"]["records"][-2:],
        strict=True,
    ):
        assert actual.items() <= expected.items() and actual["updates"] == method_fixtures.SAVED_AT
    torch.testing.assert_close(state["traces"], saved["vector"]["traces"]["ops"], rtol=0, atol=0)
    torch.testing.assert_close(state["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0)


@dataclasses.dataclass
class Statistics:
    total: float = 0.0


class Stateful(rl.TDLambda):
    """Each attribute changes as it learns, and decides its targets."""

    def __init__(self, head, optimizer, **settings):
        super().__init__(head, optimizer, **settings)
        self.frozen, self.later_copy = copy.deepcopy(head), None
        self.tensor, self.small_counts, self._count = torch.zeros(2), np.zeros(3, np.uint8), 0
        self.replay, self.counts = collections.deque(maxlen=3), collections.defaultdict(int)
        self.generator, self.mean, self.statistics = (
            np.random.default_rng(0),
            rl.IncrementalMean(),
            Statistics(),
        )
        self.by_parameter, self.scalar, self.transform = {}, np.float32(0.1), lambda x: 0.5 * x
        self._iterator = (number for number in range(3))

    def next_value(self, t):
        heads = [self.frozen, self.later_copy or self.head]
        return sum(head(torch.tensor(t.next_obs)[None]).max().item() for head in heads) / 2

    def reward(self, t):
        terms = [self.tensor.sum().item(), self.small_counts[0], self.counts[t.action], self.replay[0].reward]
        terms += [self.generator.random(), self.mean.mean, self.statistics.total, self.scalar]
        return self.transform(float(sum(terms) + self.by_parameter[self.head.weight])) / 100

    def update(self, t):
        self._count += 1
        if self._count % 4 == 0:
            self.frozen.load_state_dict(self.head.state_dict())
            self.later_copy = copy.deepcopy(self.head)
        self.tensor += t.reward
        self.small_counts[t.action] += 1
        self.counts[t.action] += 1
        self.replay.append(t._replace(obs=t.obs.copy(), next_obs=t.next_obs.copy()))
        self.mean.update(t.reward)
        self.statistics.total += t.reward
        self.scalar *= np.float32(1.01)
        self.by_parameter[self.head.weight] = self.by_parameter.get(self.head.weight, 0) + 0.1
        return super().update(t)


class StatefulSGD(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params, 0.05)
        self.step_count = 0

    def step(self):
        self.step_count += 1
        return super().step() if self.step_count % 3 else None


class StatefulTraceOptimizer(rl.optim.TraceOptimizer):
    def __init__(self, params):
        super().__init__(params, 0.05)
        self._errors = []

    def update(self, ops, error):
        self._errors.append(error)
        ops.move(sum(self._errors) / len(self._errors))


def create_stateful(optimizer=StatefulSGD):
    return Stateful(head := create_tile_head(3), optimizer(head.parameters()), gamma=0.9, lam=0.8)


@pytest.mark.parametrize("optimizer", [StatefulSGD, StatefulTraceOptimizer])
@pytest.mark.parametrize("env_count", [None, 2])
@pytest.mark.filterwarnings("error")
def test_all_state_on_self_resumes_bit_for_bit(tmp_path, optimizer, env_count):
    def train(directory, steps):
        env = gym.make("MountainCar-v0", max_episode_steps=8)
        env = env if env_count is None else gym.make_vec(env.spec, env_count, "sync")
        method, options = (
            create_stateful(optimizer),
            {"log_dir": tmp_path / directory, "logging": MINIMAL_LOGGING},
        )
        rl.train(env, method, rl.EpsilonGreedy(0.5), steps=steps, resume=True, **options)
        return get_weights(method.head)

    train("resumed", 22)
    assert np.array_equal(actual := train("resumed", 40), train("unbroken", 40)) and actual.any()


def test_a_copy_of_a_trace_optimizer_has_its_attributes():
    optimizer = StatefulTraceOptimizer(create_tile_head().parameters())
    optimizer._errors.append(1.0)
    assert copy.deepcopy(optimizer)._errors == [1.0]


def test_what_cannot_be_saved_raises():
    method = create_stateful()
    method.batches = method._iterator
    del method._iterator
    with pytest.raises(TypeError, match=r"self\.batches \(generator\) cannot be read.*rename it to _batches"):
        method.state_dict()


def test_an_attribute_that_cannot_be_created_is_rejected_and_nothing_changes():
    step_through(method := create_stateful(), create_episodes(), control=True)
    method.extra = torch.nn.GRUCell(1, 1)
    with pytest.raises(ValueError, match=r"self\.extra of Stateful cannot be created"):
        (other := create_stateful()).load_state_dict(method.state_dict())
    assert not (other._count or other.tensor.any() or other.frozen.weight.any() or other.head.weight.any())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(extra=1), "The state has the unknown key 'extra'"),
        (lambda state: state.pop("traces"), "The state lacks the key 'traces'"),
        (lambda state: state["parts"]["rule"].update(lamda=0), "has the unknown key 'lamda'"),
        (lambda state: state["parts"]["rule"].pop("lam"), "lacks the key 'lam'"),
    ],
)
def test_loading_is_strict(change, message):
    change(state := method_fixtures.create_method("TDLambda").state_dict())
    with pytest.raises(ValueError, match=message):
        method_fixtures.create_method("TDLambda").load_state_dict(state)


class Planning(gym.Wrapper):
    """Makes one update through a second method at each step, as Dyna does."""

    def __init__(self, env, head, engine):
        super().__init__(env)
        self.planner = rl.TDLambda(
            head, torch.optim.SGD(head.parameters(), 0.01), gamma=0.9, lam=0.5, engine=engine
        )

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.planner.step(obs, 1.0, obs, False, action=action, next_action=0)
        return obs, *rest


@pytest.mark.filterwarnings("error")
def test_a_second_method_in_a_wrapper_resumes_bit_for_bit(tmp_path, engine):
    def train(directory, steps):
        head, options = (
            create_tile_head(3),
            {"log_dir": tmp_path / directory, "logging": MINIMAL_LOGGING, "resume": True},
        )
        method = rl.TDLambda(head, torch.optim.SGD(head.parameters(), 0.1), gamma=0.9, lam=0.8, engine=engine)
        env = Planning(gym.make("MountainCar-v0", max_episode_steps=8), head, engine)
        rl.train(env, method, rl.EpsilonGreedy(0.5), steps=steps, **options)
        return get_weights(head)

    train("resumed", 22)
    assert np.array_equal(train("resumed", 40), train("unbroken", 40))
