"""`register_head` and `copy_weights`, through Double Q(λ) with a target network."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from run_support import MINIMAL_LOGGING
from support import create_episodes, create_mlp_head, create_sgd, create_tile_head, get_weights, step_through

import rl_torch as rl

PERIOD = 4


class DoubleQ(rl.TDLambda):
    def __init__(self, head, optimizer, target_head=None, **settings):
        super().__init__(head, optimizer, **settings)
        self.target_ops = self.register_head("target", target_head or copy.deepcopy(head))
        self.update_count = 0

    def next_value(self, t):
        if t.terminated:
            return 0.0
        return self.target_ops.value(t.next_obs, int(np.argmax(self.ops.values(t.next_obs))))

    def update(self, t):
        self.update_count += 1
        if self.update_count % PERIOD == 0:
            self.target_ops.copy_weights(self.ops)
        return super().update(t)


def create_double_q(head, engine, lam=0.0, **settings):
    return DoubleQ(
        head, create_sgd(head, 0.02), gamma=0.9, lam=lam, bootstrap="max", engine=engine, **settings
    )


def learn_in_plain_torch(head, steps):
    target, optimizer = copy.deepcopy(head), create_sgd(head, 0.02)
    for count, s in enumerate(steps, 1):
        if count % PERIOD == 0:
            target.load_state_dict(head.state_dict())
        obs, next_obs = torch.tensor(s.obs)[None], torch.tensor(s.next_obs)[None]
        next_value = 0.0 if s.terminated else target(next_obs)[0, head(next_obs).argmax()].item()
        optimizer.zero_grad()
        ((s.reward + 0.9 * next_value - head(obs)[0, s.action]) ** 2 / 2).backward()
        optimizer.step()
    return get_weights(head), target.state_dict()


@pytest.mark.parametrize("create_head", [create_tile_head, create_mlp_head])
def test_double_q_equals_plain_torch_and_reloads_bit_for_bit(engine, create_head):
    steps = [s for episode in create_episodes() for s in episode]
    step_through(method := create_double_q(create_head(3), engine), steps, control=True)
    expected_weights, expected_target = learn_in_plain_torch(create_head(3), steps)
    assert_allclose(get_weights(method.head), expected_weights, atol=1e-12)
    torch.testing.assert_close(method.state_dict()["target"], expected_target)

    uninterrupted, first, second = (create_double_q(create_head(3), engine, lam=0.8) for _ in range(3))
    step_through(uninterrupted, steps, control=True)
    step_through(first, steps[:14], control=True)
    second.load_state_dict(first.state_dict())
    step_through(second, steps[14:], control=True)
    assert np.array_equal(get_weights(second.head), get_weights(uninterrupted.head))


class Retrace(rl.TDLambda):
    def get_trace_coefficient(self, t):
        return min(1.0, t.ratio)


@pytest.mark.parametrize("cls", [DoubleQ, Retrace])
def test_a_run_of_a_subclass_resumes_bit_for_bit(tmp_path, engine, cls):
    def train(directory, steps):
        head, env = create_tile_head(3), gym.make("MountainCar-v0", max_episode_steps=30)
        method = cls(head, create_sgd(head, 0.02), gamma=0.9, lam=0.8, bootstrap="expected", engine=engine)
        options = {"log_dir": tmp_path / directory, "logging": MINIMAL_LOGGING, "resume": True}
        rl.train(
            env, method, rl.EpsilonGreedy(0.5), target_policy=rl.EpsilonGreedy(0.1), steps=steps, **options
        )
        return get_weights(head)

    train("resumed", 47)
    assert np.array_equal(train("resumed", 100), train("uninterrupted", 100))


def test_a_vector_of_one_environment_gives_the_plain_result():
    results = []
    for env in (gym.make("MountainCar-v0"), gym.make_vec("MountainCar-v0", 1)):
        rl.train(env, method := create_double_q(create_mlp_head(3), "autograd", lam=0.8), steps=202)
        results.append(get_weights(method.head))
    assert_allclose(*results, atol=1e-12)


def test_heads_of_different_shapes_are_not_copied(engine):
    method = create_double_q(create_tile_head(3), engine, target_head=create_tile_head(3, hash_size=50))
    with pytest.raises(ValueError, match="copy_weights needs two heads whose parameters and buffers"):
        step_through(method, create_episodes(), control=True)


def test_a_used_name_and_an_unassigned_result_are_rejected():
    method = create_double_q(create_tile_head(3), "autograd")
    with pytest.raises(ValueError, match="name='optimizer' is already a key"):
        method.register_head("optimizer", create_tile_head(3))
    method.register_head("other", create_tile_head(3))
    with pytest.raises(ValueError, match=r"register_head\('other', ...\) must be assigned to exactly one"):
        step_through(method, create_episodes(), control=True)
