"""Vector environments: one trace or window each, one head, the mean of the updates."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from reference import Model
from support import (
    Step,
    create_episodes,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
    step_through,
)
from torch import nn

import rl_torch as rl

MODES = list(gym.vector.AutoresetMode)


def step_vector(method, streams):
    for steps in zip(*streams, strict=True):
        s = Step(*map(np.array, zip(*steps, strict=True)))
        options = {"action": s.action, "next_action": s.next_action, "next_probs": s.next_probs}
        method.step(s.obs, s.reward, s.next_obs, s.terminated, s.truncated, autoreset="disabled", **options)


def create_stream(lengths, seed=0):
    return [s for episode in create_episodes(lengths, seed=seed) for s in episode]


def create_adam(head):
    return torch.optim.Adam(head.parameters(), 0.01)


def create_builtin(cls):
    return lambda head: cls(head.parameters())


def create_streaming_mlp(n_actions):
    return create_mlp_head(n_actions, scale_rewards=True, normalize=True)


SETUPS = [
    (rl.TDLambda, create_mlp_head, create_adam, {"lam": 0.8, "bootstrap": "max"}),
    (rl.TDLambda, create_tile_head, create_sgd, {"lam": 0.8, "trace": "replacing", "bootstrap": "expected"}),
    (rl.TDLambda, create_mlp_head, create_builtin(rl.optim.ObGD), {"lam": 0.8}),
    (rl.TDLambda, create_mlp_head, create_builtin(rl.optim.Intentional), {"lam": 0.8}),
    (rl.TDLambda, create_mlp_head, create_builtin(rl.optim.Adaptive), {"lam": 0.8}),
    (rl.TDLambda, create_streaming_mlp, create_adam, {"lam": 0.8}),
    (rl.NStepTD, create_mlp_head, create_adam, {"n": 3}),
    (rl.GradientMC, create_tile_head, create_builtin(rl.optim.SampleAverage), {}),
    (rl.LambdaReturn, create_mlp_head, create_adam, {"lam": 0.8}),
    (rl.TrueOnlineTDLambda, create_tile_head, create_sgd, {"lam": 0.8}),
    (rl.QRC, create_mlp_head, create_adam, {"lam": 0.8}),
]


@pytest.mark.parametrize(("cls", "make_head", "optimizer", "settings"), SETUPS)
@pytest.mark.parametrize("copies", [1, 3])
def test_copies_of_one_environment_give_the_single_result(cls, make_head, optimizer, settings, copies):
    heads = make_head(3), make_head(3)
    single, vector = (cls(head, optimizer(head), gamma=0.9, engine="autograd", **settings) for head in heads)
    step_through(single, create_stream((7, 5, 4)), control=True)
    step_vector(vector, [create_stream((7, 5, 4))] * copies)
    if make_head is create_streaming_mlp and copies > 1:  # more samples: the same mean, another deviation
        assert_allclose(vector.head.observation_moments.mean, single.head.observation_moments.mean)
    else:
        assert_allclose(get_weights(vector.head), get_weights(single.head), atol=1e-8)


class Branching(nn.Module):
    def __init__(self, n_actions):
        super().__init__()
        self.inner = create_mlp_head(n_actions)

    def forward(self, obs):
        return self.inner(obs) * (2 if obs.sum() > 1 else 1)


class MixingItsInput(Branching):
    def forward(self, obs):
        return self.inner(obs - obs.mean())


@pytest.mark.parametrize(
    ("make_head", "engine"),
    [
        *((h, "autograd") for h in (create_mlp_head, create_tile_head, Branching, MixingItsInput)),
        (create_mlp_head, "compiled"),
    ],
)
def test_the_update_is_the_mean_over_separate_traces(make_head, engine):
    head, streams = (
        make_head(3),
        [create_stream((3, 9), 1), create_stream((12,), 2), create_stream((5, 1, 6), 3)],
    )
    m = Model(head, "sarsa")
    z = np.zeros((3, len(m.w)))
    for steps in zip(*streams, strict=True):
        z = 0.9 * 0.8 * z + [m.gradient(s) for s in steps]
        m.w = m.w + 0.02 * np.array([s.reward + 0.9 * m.next_value(s) - m.q(s) for s in steps]) @ z / 3
        z *= [[not (s.terminated or s.truncated)] for s in steps]
    step_vector(
        method := rl.TDLambda(head, create_sgd(head, 0.02), gamma=0.9, lam=0.8, engine=engine), streams
    )
    assert_allclose(get_weights(head), m.w, atol=1e-10)
    assert all(trace.shape == (3, *head.get_parameter(name).shape) for name, trace in method.traces.items())


def test_state_and_settings_reach_every_environment(engine):
    streams = [create_stream((3, 9), 1), create_stream((12,), 2)]
    first, second = (
        rl.NStepTD(
            head := create_mlp_head(3), rl.optim.Intentional(head.parameters()), gamma=0.9, n=3, engine=engine
        )
        for _ in "ab"
    )
    step_vector(first, [steps[:5] for steps in streams])
    second.load_state_dict(first.state_dict())
    unchanged = copy.deepcopy(first)
    first.gamma = second.gamma = 0.5
    for method in (first, second, unchanged):
        step_vector(method, [steps[5:] for steps in streams])
    assert np.array_equal(get_weights(first.head), get_weights(second.head))
    assert not np.allclose(get_weights(first.head), get_weights(unchanged.head))


def test_the_average_reward_is_shared(engine):
    method = rl.DifferentialTDLambda(
        head := create_table_head(1), create_sgd(head, 0), lam=0, beta=0.5, engine=engine
    )
    for _ in range(2):
        method.step([0, 0], [1.0, 3.0], [0, 0], [False, False])
    assert method.average_reward == 2 * (1 - 0.5**2)


class TwoSteps(gym.Env):
    """States 0, 1 and 2, with a reward of 1 for each step and a time-out at the end."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state += 1
        return self.state, 1.0, False, self.state == 2, {}


def create_counting_method():
    head = create_table_head(3)
    head.weight.data[0, 2] = 10
    return rl.TDLambda(head, rl.optim.SampleAverage(head.parameters()), gamma=1, lam=0)


@pytest.mark.parametrize(("mode", "transitions"), list(zip(MODES, (4, 6, 6), strict=True)))
def test_step_learns_from_no_reset(mode, transitions):
    env, method = gym.vector.SyncVectorEnv([TwoSteps] * 2, autoreset_mode=mode), create_counting_method()
    obs, _ = env.reset(seed=0)
    for _ in range(6):
        next_obs, reward, terminated, truncated, info = env.step(np.zeros(2, int))
        method.step(
            obs, reward, next_obs, terminated, truncated, autoreset=mode, final_obs=info.get("final_obs")
        )
        obs = next_obs
        if mode.name == "DISABLED" and truncated.any():
            obs, _ = env.reset(options={"reset_mask": truncated})
    assert method.optimizer.state[method.head.weight]["visits"].tolist() == [[transitions, transitions, 0]]
    assert get_weights(method.head)[1:].tolist() == [1 + 10, 10]


def test_a_wrong_autoreset_mode_raises():
    method = create_counting_method()
    method.step([1], [1.0], [0], [False], [True])
    with pytest.raises(ValueError, match="autoreset="):
        method.step([0], [1.0], [1], [False], [False])


def test_one_bad_environment_changes_no_weight():
    method = rl.TDLambda(head := create_table_head(3), create_sgd(head), gamma=1, lam=0)
    for obs, rewards in (([0, 1], [1.0, np.nan]), ([0, 3], [1.0, 1.0])):
        with pytest.raises(ValueError, match=r"reward|an integer"):
            method.step(obs, rewards, [0, 0], [False, False])
    assert not head.weight.any()


@pytest.mark.parametrize("mode", MODES)
def test_train_on_one_vector_environment_is_the_single_run(mode):
    def run(env):
        head = rl.LinearValue(4, 2).double()
        method = rl.NStepTD(head, create_sgd(head, 0.01), gamma=0.9, n=3, engine="autograd")
        return rl.train(env, method, rl.EpsilonGreedy(0.5), steps=150, seed=1).returns, get_weights(head)

    def make_env():
        return gym.make("CartPole-v1", max_episode_steps=14)

    for actual, expected in zip(
        run(gym.vector.SyncVectorEnv([make_env], autoreset_mode=mode)), run(make_env()), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("mode", MODES)
def test_train_counts_the_transitions_of_all_environments(mode):
    method = create_counting_method()
    result = rl.train(gym.vector.SyncVectorEnv([TwoSteps] * 3, autoreset_mode=mode), method, steps=24)
    assert (result.steps, result.returns.tolist(), result.engine) == (24, [2] * 12, "compiled")
    assert method.optimizer.state[method.head.weight]["visits"].tolist() == [[12, 12, 0]]


UNEVEN = [create_stream((3, 21), 1), create_stream((24,), 2), create_stream((5, 1, 18), 3)]


@pytest.mark.parametrize(("cls", "make_head", "optimizer", "settings"), SETUPS)
def test_the_engines_agree_on_different_environments(cls, make_head, optimizer, settings):
    """Nine are enough for the compiled engine to batch its forward passes, with one left over."""
    heads = [make_head(3), make_head(3)]
    for head, engine in zip(heads, ("autograd", "compiled"), strict=True):
        step_vector(cls(head, optimizer(head), gamma=0.9, engine=engine, **settings), UNEVEN * 3)
    assert_allclose(*map(get_weights, heads), atol=1e-8)


def test_a_change_of_engine_keeps_each_environments_episode():
    heads = [create_mlp_head(3), create_mlp_head(3)]
    switching, reference = (
        rl.NStepTD(h, rl.optim.Intentional(h.parameters()), gamma=0.9, n=3) for h in heads
    )
    step_vector(reference, UNEVEN)
    step_vector(switching, [steps[:8] for steps in UNEVEN])
    hook = heads[0].register_forward_hook(lambda *arguments: None)
    step_vector(switching, [steps[8:16] for steps in UNEVEN])
    assert switching.engine == "autograd"
    hook.remove()
    switching.backend_selector.discard_backend()
    step_vector(switching, [steps[16:] for steps in UNEVEN])
    assert switching.engine == "compiled"
    assert_allclose(*map(get_weights, heads), atol=1e-8)


class Smoothing(rl.TDLambda):
    episode_attributes = ("previous_reward", "action_counts")
    previous_reward = 0.0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.action_counts, self.update_count = np.zeros(3), 0

    def target(self, t):
        reward, self.previous_reward = (t.reward + self.previous_reward) / 2, t.reward
        self.action_counts[t.action] += 1
        self.update_count += 1
        return reward / self.action_counts[t.action] + self.gamma * self.next_value(t)


def test_a_compiled_subclass_has_its_episode_attributes_for_each_environment():
    def create_method(engine):
        return Smoothing(
            head := create_mlp_head(3), create_sgd(head, 0.01), gamma=0.9, lam=0.8, engine=engine
        )

    reference, first, resumed = map(create_method, ("autograd", "compiled", "compiled"))
    step_vector(reference, UNEVEN)
    step_vector(first, [steps[:10] for steps in UNEVEN])
    resumed.load_state_dict(first.state_dict())
    step_vector(resumed, [steps[10:] for steps in UNEVEN])
    assert resumed.update_count == 72
    assert_allclose(get_weights(resumed.head), get_weights(reference.head), atol=1e-10)


@pytest.mark.parametrize("mode", MODES)
def test_compiled_environments_give_the_result_of_the_real_ones(mode):
    def train(wrapper, engine):
        env = gym.make_vec("MountainCar-v0", 3, "sync", {"autoreset_mode": mode}, max_episode_steps=30)
        env.envs[1] = gym.make("MountainCar-v0", max_episode_steps=7)
        method = rl.NStepTD(
            head := create_mlp_head(3), create_sgd(head, 0.001), gamma=0.9, n=3, engine=engine
        )
        result = rl.train(
            wrapper(env), method, rl.EpsilonGreedy(0.5), steps=200, callback=lambda r: None, every=21
        )
        next_obs = [env.step(np.zeros(3, int))[0] for _ in range(1 if mode.name == "DISABLED" else 9)]
        return result.lengths, result.end_steps, get_weights(head), next_obs

    compiled = train(lambda env: env, "compiled")
    for engine in ("compiled", "autograd"):
        for actual, expected in zip(compiled, train(gym.vector.VectorWrapper, engine), strict=True):
            assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("cls", [rl.SwiftTD, rl.LSTD])
def test_state_per_weight_cannot_be_shared(cls):
    head = create_table_head(3)
    method = cls(head, gamma=1) if cls is rl.LSTD else cls(head, create_sgd(head), gamma=1)
    with pytest.raises(ValueError, match="cannot share a head"):
        method.step([0, 1], [1.0, 1.0], [1, 2], [False, False])
