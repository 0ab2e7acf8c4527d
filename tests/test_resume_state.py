"""A resume restores the state of environments and policies exactly, or warns that it did not."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import itertools
import os
import random
import sys
import time
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from resume_harness import check_resume, create_prediction_run, get_resume_notes, run_with_interruptions
from run_support import MINIMAL_LOGGING, assert_same_run, read_checkpoint
from support import create_sgd, create_table_head

import rl_torch as rl
from rl_torch.core.snapshot.capture import ObjectGraph
from rl_torch.core.snapshot.restore import restore_snapshot
from rl_torch.core.snapshot.serialization import deserialize_builtins, serialize_builtins
from rl_torch.storage import action_recorder

STOP_STEPS = (3, 10, 22, 37)  # 10 is the end of an episode
episode_count = 0
module_generator = np.random.default_rng()


class MovingGoal(gym.Env):
    """Episodes of five steps. The rewarded action changes at episode 9, which no earlier step reveals."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.episode = 0

    def count_episode(self):
        self.episode += 1
        return self.episode

    def draw_noise(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.time = int(self.count_episode() >= 9), 0
        return np.float32([0, self.draw_noise()]), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([self.time, self.draw_noise()]),
            float(action == self.goal),
            self.time == 5,
            False,
            {},
        )


class GlobalCounter(MovingGoal):
    def __init__(self):
        global episode_count, module_generator
        episode_count, module_generator = 0, np.random.default_rng(0)

    def count_episode(self):
        global episode_count
        episode_count += 1
        return episode_count

    def draw_noise(self):
        return module_generator.random()


class ClassCounter(MovingGoal):
    def __init__(self):
        ClassCounter.total = 0

    def count_episode(self):
        type(self).total += 1
        return self.total


class ClosureCounter(MovingGoal):
    def __init__(self):
        count = 0

        def count_episode():
            nonlocal count
            count += 1
            return count

        self.count_episode = count_episode


class IteratorCounter(MovingGoal):
    def __init__(self):
        self.count_episode = itertools.count(1).__next__


class GlobalGenerators(MovingGoal):
    def draw_noise(self):
        return np.random.rand() + random.random() + torch.rand(1).item()


class SpawnedGenerators(MovingGoal):
    def draw_noise(self):
        return self.np_random.spawn(1)[0].random()


class RandomConstructor(MovingGoal):
    """The offset does not reach the outputs, since an uninterrupted run would then be irreproducible."""

    def __init__(self):
        super().__init__()
        self.offset, self.created_at = np.random.default_rng().random(), time.time()


@dataclasses.dataclass(slots=True)
class Entity:
    position: list


class Aliases(MovingGoal):
    """Objects that the run creates, an alias of one, and a view of an array."""

    def __init__(self):
        super().__init__()
        self.walls, self.dataset = {(0, 1), (5, 2)}, np.linspace(0, 1, 20_000)

    def count_episode(self):
        self.entities = [Entity([self.np_random.random()]) for _ in range(2)]
        self.player, self.grid = self.entities[1], np.zeros((2, 2))
        self.row = self.grid[1]
        return super().count_episode()

    def draw_noise(self):
        self.player.position[0] += self.dataset[self.np_random.integers(20_000)]
        self.row += 0.25
        return self.entities[1].position[0] + self.grid[1, 0]


class NestedEnv(MovingGoal):
    def __init__(self):
        super().__init__()
        self.inner = gym.make("CartPole-v1")
        self.inner.reset(seed=0)

    def draw_noise(self):
        return self.inner.reset()[0][0]


class TensorView(MovingGoal):
    def count_episode(self):
        self.grid = torch.zeros(2, 2)
        self.row = self.grid[1]
        return super().count_episode()

    def draw_noise(self):
        self.row += 0.25
        return self.grid[1, 0].item()


class CachedDraws(MovingGoal):
    def __init__(self):
        super().__init__()
        self.draw_once = functools.cache(lambda key: self.np_random.random())

    def draw_noise(self):
        return self.draw_once(self.episode % 2)


class Room:
    def __init__(self):
        self.neighbors, self.visit_count = [], 0


class DeepGraph(MovingGoal):
    """A cyclic graph that is deeper than Python's recursion limit allows to traverse."""

    def __init__(self):
        super().__init__()
        rooms = [Room() for _ in range(400)]
        for index, room in enumerate(rooms):
            room.neighbors += [rooms[index - 1], rooms[index - 2]]
        self.room = rooms[0]

    def draw_noise(self):
        self.room = self.room.neighbors[self.np_random.integers(2)]
        self.room.visit_count += 1
        return self.room.visit_count


class SetOrder(MovingGoal):
    def count_episode(self):
        self.free_cells = set(range(0, 400, 8))
        self.free_cells -= set(self.np_random.permutation(50)[:40] * 8)
        return super().count_episode()

    def draw_noise(self):
        return self.free_cells.pop() / 400


class OpaqueCounter(MovingGoal):
    """The frame of a generator cannot be read, like the memory of a physics engine."""

    def __init__(self):
        self.counter = (index + 1 for index in itertools.count())

    def count_episode(self):
        return next(self.counter)


class OpaqueFromThirdEpisode(MovingGoal):
    def count_episode(self):
        if self.episode == 2:
            self.noise = (0.01 * index for index in itertools.count())
        return super().count_episode()

    def draw_noise(self):
        return next(self.noise) if self.episode > 2 else 0.0


class OpaqueWithGlobalGenerator(OpaqueCounter, GlobalGenerators):
    pass


class OpaqueWithStateDict(MovingGoal):
    def __init__(self):
        self.memory = memoryview(bytearray(1))

    def count_episode(self):
        self.memory[0] += 1
        return self.memory[0]

    def state_dict(self):
        return {"count": self.memory[0]}

    def load_state_dict(self, state):
        self.memory[0] = state["count"]


class IncompleteStateDict(MovingGoal):
    def state_dict(self):
        return {"time": self.time}  # which exists only after a reset

    def load_state_dict(self, state):
        self.time = state["time"]


def wrap_in_stateful_wrappers(env):
    env = gym.wrappers.StickyAction(gym.wrappers.RecordEpisodeStatistics(env), 0.5)
    env = gym.wrappers.DelayObservation(gym.wrappers.NormalizeObservation(env), 1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeReward(env), 3)


def create_normalized_vector():
    env = gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([MovingGoal] * 2))
    return gym.wrappers.vector.NormalizeReward(env)


SNAPSHOTTED = [MovingGoal, GlobalCounter, ClassCounter, ClosureCounter, IteratorCounter, GlobalGenerators]
SNAPSHOTTED += [SpawnedGenerators, RandomConstructor, Aliases, OpaqueWithStateDict, IncompleteStateDict]
ENVIRONMENTS = {env_class.__name__: (env_class, False) for env_class in SNAPSHOTTED} | {
    "wrappers": (lambda: wrap_in_stateful_wrappers(MovingGoal()), False),
    "vector_wrappers": (create_normalized_vector, False),
    "native_vector": (lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=5), False),
    "nested_env": (NestedEnv, False),
    "tensor_view": (TensorView, True),
    "cached_draws": (CachedDraws, True),
    "deep_graph": (DeepGraph, True),
    "set_order": (SetOrder, True),
    "opaque": (lambda: wrap_in_stateful_wrappers(OpaqueCounter()), True),
    "opaque_later": (OpaqueFromThirdEpisode, True),
    "opaque_with_global_generator": (OpaqueWithGlobalGenerator, True),
    "opaque_vector": (lambda: gym.vector.SyncVectorEnv([OpaqueCounter] * 2, autoreset_mode="Disabled"), True),
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_environment_state_is_restored(tmp_path, monkeypatch, name):
    create_env, is_replayed = ENVIRONMENTS[name]
    monkeypatch.setattr(action_recorder, "MAX_BUFFERED_ACTIONS", 7)
    check_resume(tmp_path, lambda: create_prediction_run(create_env()), 58, STOP_STEPS)
    assert (read_checkpoint(tmp_path / "resumed")["interaction"]["env"]["replay"] is not None) == is_replayed


def test_episode_counter_is_restored_on_both_engines(tmp_path, engine):
    def create_arguments():
        head = rl.LinearValue(rl.TileCoding([0, 0], [5, 1], 4, 3), 2).double()
        method = rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0.8, engine=engine)
        return {"env": MovingGoal(), "method": method, "policy": rl.FixedPolicy([1, 0])}

    result = check_resume(tmp_path, create_arguments, 60, STOP_STEPS)
    assert result.returns.tolist() == [5] * 8 + [0] * 4


class Alternating(rl.Policy):
    needs_values = False

    def __init__(self):
        self.recent = collections.deque([0], maxlen=3)

    def probabilities(self, values, mask=None, obs=0):
        self.recent.append((sum(self.recent) + 1) % 5)
        return np.array([self.recent[-1], 4 - self.recent[-1]]) / 4


def create_stateful_function():
    state = {"calls": 0}

    def choose_action(obs):
        state["calls"] += 1
        return state["calls"] // 7 % 2

    return choose_action


class DecayPerCall:
    def __init__(self):
        self.epsilon = 1.0

    def __call__(self, step):
        self.epsilon *= 0.97
        return self.epsilon


POLICIES = {
    "subclass": Alternating,
    "closure": create_stateful_function,
    "iterator": lambda: functools.partial(next, iter([0, 0, 1, 0, 1, 1, 1] * 20)),
    "schedule": lambda: rl.EpsilonGreedy(DecayPerCall()),
}


@pytest.mark.parametrize("name", POLICIES)
def test_policy_state_is_restored(tmp_path, name):
    def create_arguments():
        head = rl.LinearValue(2, 2).double()
        method = rl.TDLambda(head, create_sgd(head, 0.01), gamma=0.9, lam=0.8, engine="autograd")
        return {"env": MovingGoal(), "method": method, "policy": POLICIES[name]()}

    check_resume(tmp_path, create_arguments)


def test_action_space_that_is_a_class_attribute_is_restored(tmp_path):
    def create_arguments():
        env = MovingGoal()
        return create_prediction_run(env, lambda obs: env.action_space.sample())

    check_resume(tmp_path, create_arguments)


def test_changes_made_by_a_callback_are_restored(tmp_path, engine):
    def create_arguments():
        env, policy = gym.make("FrozenLake-v1"), rl.EpsilonGreedy(rl.LinearSchedule(1, 0, 40))
        method = rl.TDLambda(
            head := create_table_head(16, 4, fill=1), create_sgd(head), gamma=0.9, lam=0.8, engine=engine
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(method.optimizer, 60)  # not in extras
        generator = np.random.default_rng(0)

        def callback(result):
            scheduler.step()
            method.lam = generator.random()
            if result.steps == 8:
                policy.epsilon = 0.9  # which ends the schedule
                env.unwrapped.P[0][0] = [(1.0, 0, 5.0, False)]
                env._max_episode_steps = 6
            if result.steps == 25:
                policy.epsilon = rl.LinearSchedule(0.2, 1, 45)

        return {"env": env, "method": method, "policy": policy, "callback": callback}

    check_resume(tmp_path, create_arguments)


def test_head_settings_assigned_by_a_callback_are_restored(tmp_path):
    def create_arguments():
        torch.manual_seed(0)
        head = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))

        def callback(result):
            if result.steps == 8:
                head[1].p = 0.5
                head[0].requires_grad_(False)

        method = rl.TDLambda(head, create_sgd(head, 0.01), gamma=0.9, lam=0.8, engine="autograd")
        return {"env": GlobalGenerators(), "method": method, "callback": callback}

    check_resume(tmp_path, create_arguments)
    assert rl.load(tmp_path / "resumed")[1].p == 0.5


@pytest.mark.parametrize("create_env", [MovingGoal, OpaqueCounter])
def test_same_objects_resume_exactly(tmp_path, create_env):
    options = {"logging": rl.Logging(1, pictures=False, value_error=False), "resume": True}
    arguments = create_prediction_run(create_env())
    for steps in (12, 33, 60):
        resumed = rl.train(**arguments, steps=steps, log_dir=tmp_path / "resumed", **options)
    expected = rl.train(**(uninterrupted := create_prediction_run(create_env())), steps=60)
    assert resumed.returns.tolist() == expected.returns.tolist() and resumed.notes == []
    assert torch.equal(arguments["method"].head.weight, uninterrupted["method"].head.weight)


def test_objects_ahead_of_the_checkpoint_are_rolled_back(tmp_path):
    arguments, options = (
        create_prediction_run(MovingGoal()),
        {"logging": MINIMAL_LOGGING, "resume": True, "steps": 60},
    )

    def raise_error(result):
        arguments["method"].lam = 0.1
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        rl.train(**arguments, log_dir=tmp_path / "resumed", callback=raise_error, every=44, **options)
    rl.train(**arguments, log_dir=tmp_path / "resumed", **options)
    rl.train(**create_prediction_run(MovingGoal()), log_dir=tmp_path / "uninterrupted", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


class TransientDifference(OpaqueCounter):
    """Each instance has its own reward at the second step, and agrees with the others after that."""

    def __init__(self):
        super().__init__()
        self.bonuses = (bonus for bonus in [0, next(self.instance_numbers), *[0] * 99])

    instance_numbers = itertools.count()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + next(self.bonuses), *rest


@pytest.mark.parametrize("is_vector", [False, True])
def test_replay_that_differs_at_an_early_step_is_reported(tmp_path, is_vector):
    def create_arguments():
        return create_prediction_run(
            gym.vector.SyncVectorEnv([TransientDifference] * 2) if is_vector else TransientDifference()
        )

    with pytest.warns(rl.RunWarning, match=r"new episode at step 2\d.*counter \(generator\).*diverged"):
        result = run_with_interruptions(tmp_path, create_arguments, 60, [24])
    assert len(get_resume_notes(tmp_path)) == 1 and (result.lengths == 5).all()
    assert result.steps - result.lengths.sum() > 0  # the abandoned episode is in no row


class SystemEntropy(MovingGoal):
    def draw_noise(self):
        return int.from_bytes(os.urandom(2)) / 2**16


class UnseededGenerator(MovingGoal):
    def draw_noise(self):
        return np.random.default_rng().random()


@pytest.mark.parametrize("create_env", [SystemEntropy, UnseededGenerator])
def test_environment_that_ignores_its_seed_is_reported(tmp_path, create_env):
    with pytest.warns(rl.RunWarning, match="draw_noise reads cannot be saved"):
        run_with_interruptions(tmp_path, lambda: create_prediction_run(create_env()), 30, [12])


def test_recording_beyond_its_size_limit_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(action_recorder, "MAX_RECORDING_BYTES", 0)
    with pytest.warns(rl.RunWarning, match="no complete recording"):
        run_with_interruptions(tmp_path, lambda: create_prediction_run(OpaqueCounter()), 30, [12])


def test_opaque_policy_state_is_reported(tmp_path):
    def create_arguments():
        actions = itertools.cycle([0, 1, 1])
        return create_prediction_run(MovingGoal(), lambda obs: next(actions))

    with pytest.warns(rl.RunWarning, match=r"resumed at step 12, and may differ.*policy.actions.*\(cycle\)"):
        run_with_interruptions(tmp_path, create_arguments, 30, [12])


def test_opaque_environment_used_since_the_checkpoint_is_reported(tmp_path):
    arguments, options = (
        create_prediction_run(OpaqueCounter()),
        {"log_dir": tmp_path, "logging": MINIMAL_LOGGING},
    )
    rl.train(**arguments, steps=7, **options)
    rl.train(**create_prediction_run(arguments["env"]), steps=7)
    with pytest.warns(rl.RunWarning, match="stepped since the checkpoint"):
        rl.train(**arguments, steps=20, resume=True, **options)


NOISE_SCALE = 1.0


class ScaledNoise(MovingGoal):
    def draw_noise(self):
        return NOISE_SCALE * self.np_random.random()


def test_edited_global_constant_is_kept_and_reported(tmp_path, monkeypatch):
    options = {"log_dir": tmp_path, "logging": MINIMAL_LOGGING, "resume": True}
    rl.train(**create_prediction_run(ScaledNoise()), steps=7, **options)
    monkeypatch.setattr(sys.modules[__name__], "NOISE_SCALE", 2.0)
    with pytest.warns(rl.RunWarning, match="NOISE_SCALE was 1.0, and now it is 2.0"):
        rl.train(**create_prediction_run(ScaledNoise()), steps=9, **options)
    assert NOISE_SCALE == 2.0


class AnyActions(MovingGoal):
    """The reward depends on the whole action, and is a tensor in an autograd graph."""

    def __init__(self, action_space, is_opaque):
        super().__init__()
        self.action_space, self.scale = action_space, torch.ones((), requires_grad=True)
        self.handle = memoryview(b"") if is_opaque else None

    def step(self, action):
        assert action in self.action_space
        obs, _, *flags, _ = super().step(0)
        self.last_reward = self.scale * (sum(repr(action).encode()) % 7)
        return torch.from_numpy(obs) * self.scale, self.last_reward, *flags, {"cost": self.last_reward}


BOX = gym.spaces.Box(0, 1, (2,))
ACTION_SPACES = {
    "one_of": lambda: gym.spaces.OneOf([gym.spaces.Discrete(3), BOX]),
    "sequence": lambda: gym.spaces.Sequence(BOX),
    "stacked_sequence": lambda: gym.spaces.Sequence(BOX, stack=True),
    "graph": lambda: gym.spaces.Graph(BOX, gym.spaces.Discrete(2)),
    "text": lambda: gym.spaces.Text(4),
    "dict": lambda: gym.spaces.Dict(a=gym.spaces.MultiBinary(2), b=gym.spaces.Tuple([BOX])),
}


@pytest.mark.parametrize("is_opaque", [False, True])
@pytest.mark.parametrize("name", ACTION_SPACES)
def test_any_action_space_and_tensor_outputs(tmp_path, name, is_opaque):
    def create_arguments():
        return create_prediction_run(AnyActions(ACTION_SPACES[name](), is_opaque))

    resumed = check_resume(tmp_path, create_arguments, 20, [8])
    assert resumed.returns.tolist() == rl.train(**create_arguments(), steps=20, seed=3).returns.tolist()


class Color(enum.Enum):
    RED = 1


Point = collections.namedtuple("Point", "x y")
LEAVES = st.one_of(
    *(st.none(), st.integers(), st.floats(), st.text(max_size=3), st.binary(max_size=3), st.fractions()),
    st.sampled_from([Color.RED, range(3), np.float32(0.1), np.str_("a"), 1j, np.dtype("u2"), abs, Entity]),
    st.builds(np.full, st.sampled_from([(), (0, 2), (2, 1)]), st.sampled_from([True, 3, 0.1, "ab", None])),
    st.builds(torch.full, st.sampled_from([(), (0,), (2,)]), st.sampled_from([True, 3, 0.5])),
    st.builds(array.array, st.just("i"), st.lists(st.integers(0, 9))),
)
VALUES = st.recursive(
    LEAVES,
    lambda children: st.one_of(
        *(st.lists(children), st.tuples(children), st.builds(Point, children, children)),
        *(st.builds(Entity, children), st.builds(types.SimpleNamespace, value=children)),
        st.builds(collections.deque, st.lists(children), st.just(2)),
        st.builds(collections.defaultdict, st.just(list), st.dictionaries(st.integers(), children)),
    ),
    max_leaves=8,
)


@given(VALUES, VALUES)
def test_snapshot_round_trip(initial_value, later_value):
    def create_graph():
        root = Entity([abs, copy.deepcopy(initial_value)])
        return root, ObjectGraph({"env": {"env": root}})

    (source, source_graph), (target, target_graph) = create_graph(), create_graph()
    source.position += [later_value, later_value]
    assert (
        restore_snapshot(
            target_graph, deserialize_builtins(serialize_builtins(source_graph.capture_snapshot()))
        )
        == []
    )
    assert repr(target) == repr(source)
    assert not isinstance(later_value, list | Entity) or target.position[2] is target.position[3]


def test_snapshot_does_not_replace_a_method():
    snapshot = ObjectGraph({"env": {"env": MovingGoal()}}).capture_snapshot()
    snapshot["nodes"][0]["attributes"]["step"] = None
    assert restore_snapshot(ObjectGraph({"env": {"env": (env := MovingGoal())}}), snapshot) == ["env.step"]
    assert callable(env.step)


def test_snapshot_does_not_allocate_classes_of_other_packages():
    root = Entity([])
    graph = ObjectGraph({"env": {"env": root}})
    root.position = types.SimpleNamespace()
    snapshot = graph.capture_snapshot()
    snapshot["nodes"][1]["label"] = "subprocess:Popen"
    assert restore_snapshot(ObjectGraph({"env": {"env": Entity([])}}), snapshot) == ["env.position"]
