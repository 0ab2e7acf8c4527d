import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx
from run_support import Spy, read_curves
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl


def make_frozen_lake():
    return gym.make("FrozenLake-v1")


def create_learner(engine="autograd", n_actions=4, lr=0.1):
    head = create_table_head(16, n_actions, fill=0.5)
    return rl.TDLambda(head, create_sgd(head, lr), gamma=0.9, lam=0.8, engine=engine)


def test_the_loop_is_the_books_sarsa_lambda(engine):
    """The book's box, on the actions taken. At ε=1 it also shows that they are the ones bootstrapped on."""
    env, method = Spy(gym.make("FrozenLake-v1", max_episode_steps=-1)), create_learner(engine)
    result = rl.train(env, method, rl.EpsilonGreedy(1), episodes=12, seed=5)

    real, actions, q, lengths = make_frozen_lake(), iter(env.actions), np.full((4, 16), 0.5), []
    for episode in range(12):
        (state, _), action, z = real.reset(seed=None if episode else 5), next(actions), np.zeros_like(q)
        lengths.append(0)
        while action is not None:
            after, reward, terminated, *_ = real.step(action)
            next_action = None if terminated else next(actions)
            error = reward + (0 if terminated else 0.9 * q[next_action, after]) - q[action, state]
            z *= 0.9 * 0.8
            z[action, state] += 1
            q += 0.1 * error * z
            state, action = after, next_action
            lengths[-1] += 1
    assert get_weights(method.head) == approx(q.ravel(), abs=1e-12)
    assert (result.lengths.tolist(), result.end_steps.tolist()) == (lengths, np.cumsum(lengths).tolist())
    assert (result.status, result.engine, result.steps) == ("finished", engine, sum(lengths))


def test_the_first_limit_reached_ends_the_run(engine):
    def get_counts(**limits):
        result = rl.train(gym.make("FrozenLake-v1", max_episode_steps=1), create_learner(engine), **limits)
        assert result.truncated.all()
        return result.steps, result.episodes

    assert [get_counts(steps=1e1, episodes=7), get_counts(steps=5, episodes=7)] == [(7, 7), (5, 5)]


def test_an_episode_that_never_ends_stops_at_the_step_limit(engine):
    method = rl.TDLambda(head := create_table_head(48), create_sgd(head), gamma=0.9, lam=0.8, engine=engine)
    with pytest.warns(rl.RunWarning, match="No episode ended in 100 steps"):
        result = rl.train(gym.make("CliffWalking-v1"), method, lambda obs: 0, steps=100)
    assert (result.steps, result.total_reward, result.final_return) == (100, -100, None)


@pytest.mark.filterwarnings("ignore::rl_torch.core.errors.RunWarning")
@pytest.mark.parametrize("draw", ["uniform", "space", "globals"])
def test_a_seed_fixes_the_actions_and_leaves_the_callers_generators_alone(draw):
    def actions(seed):
        env, head = Spy(gym.make("Pendulum-v1")), rl.LinearValue(3)
        policy = {
            "uniform": None,
            "space": lambda obs: env.action_space.sample(),
            "globals": lambda obs: random.random() + np.random.rand() - torch.rand(1),
        }[draw]
        method = rl.TDLambda(head, create_sgd(head, 0), gamma=0.9, lam=0, engine="autograd")
        rl.train(env, method, policy, steps=4, seed=seed)
        return np.ravel(env.actions).tolist()

    before = random.getstate(), torch.get_rng_state().tolist()
    assert actions(1) == actions(1) != actions(2)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


class Alternating(gym.Env):
    """Two observations in turn, with rewards 1 and 2."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        space.seed(1)
        self.observation_space, self.pair = space, [space.sample(), space.sample()]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.pair[0], {}

    def step(self, action):
        self.time += 1
        return self.pair[1], self.time, self.time == 2, False, {}


SPACES = [
    spaces.Box(-1, 1, (3,)),
    spaces.Box(0, 1, (2, 2), np.float64),
    spaces.Box(0, 2, (2,), np.uint8),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([3, 4], start=[1, -1]),
    spaces.MultiBinary(4),
    spaces.Tuple([spaces.Discrete(3), spaces.Discrete(5)]),
    spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)]),
    spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Discrete(2)]),
    spaces.Dict(b=spaces.Discrete(3), a=spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)])),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_every_observation_space(engine, space):
    head = rl.LinearValue(rl.Concatenate.for_space(space)).double()
    method, env = (
        rl.TDLambda(head, torch.optim.Adam(head.parameters()), gamma=1, lam=0, engine=engine),
        Alternating(space),
    )
    by_hand = rl.TDLambda(
        other := rl.LinearValue(head.features).double(),
        torch.optim.Adam(other.parameters()),
        gamma=1,
        lam=0,
        engine="autograd",
    )
    for _ in range(3):
        by_hand.step(env.pair[0], 1, env.pair[1], False)
        by_hand.step(env.pair[1], 2, env.pair[1], True)
    assert rl.train(env, method, episodes=3).returns.tolist() == [3, 3, 3]
    assert get_weights(head) == approx(get_weights(other)) and get_weights(head).any()


def make_random_walk():
    return gym.make("rl_torch/RandomWalk5-v0")


def test_a_target_policy_is_learned_from_anothers_steps(tmp_path):
    method = rl.TDLambda(
        head := create_table_head(make_random_walk().observation_space.n),
        create_sgd(head, 0.001),
        gamma=1,
        lam=0.5,
    )
    options = {"log_dir": tmp_path, "logging": rl.Logging(pictures=False)}
    result = rl.train(
        make_random_walk(), method, target_policy=rl.FixedPolicy([0.3, 0.7]), steps=200_000, **options
    )
    ruin = (1 - (3 / 7) ** np.arange(1, 6)) / (1 - (3 / 7) ** 6)  # the gambler's chance of ending right
    assert get_weights(head) == approx(ruin, abs=0.03)
    assert result.returns.mean() == approx(0.5, abs=0.02)
    assert "value_error/root_behaviour_policy" in read_curves(tmp_path)


def test_a_callback_comes_on_time_and_may_stop_the_run(engine):
    seen = []

    def callback(result):
        seen.append(result.steps)
        return result.steps >= 21 or "any other value"

    result = rl.train(make_frozen_lake(), create_learner(engine), steps=100, callback=callback, every=7)
    assert (seen, result.status, result.steps) == ([7, 14, 21], "stopped", 21)
    seen.clear()
    result = rl.train(
        make_frozen_lake(),
        create_learner(engine),
        episodes=4,
        callback=lambda r: seen.append(r.steps),
        every="episode",
    )
    assert seen == result.end_steps.tolist()


def test_a_callback_sees_the_weights_and_its_changes_take_effect(engine):
    method, seen = create_learner(engine), []

    def freeze_head(result):
        seen.append(get_weights(method.head).tolist())
        method.optimizer.param_groups[0]["lr"] = 0

    rl.train(make_frozen_lake(), method, steps=40, callback=freeze_head, every=20)
    rl.train(make_frozen_lake(), shorter := create_learner(engine), steps=20)
    assert seen == [get_weights(shorter.head).tolist()] * 2 and len(set(seen[0])) > 1


def test_an_overridden_step_sees_every_transition():
    class Counting(rl.TDLambda):
        calls = 0

        def step(self, *args, **kwargs):
            self.calls += 1
            return super().step(*args, **kwargs)

    counting, plain = (
        Counting(head := create_table_head(16, 4, fill=0.5), create_sgd(head), gamma=0.9, lam=0.8),
        create_learner(),
    )
    for method in (counting, plain):
        rl.train(make_frozen_lake(), method, rl.EpsilonGreedy(0.5), steps=30)
    assert counting.calls == 30 and get_weights(head) == approx(get_weights(plain.head))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": None}, "give steps, episodes or both"),
        ({"steps": 0}, "steps must be an integer"),
        ({"seed": -1}, "seed must be"),
        ({"env": "FrozenLake-v1"}, "must be an environment"),
        ({"env": gym.make("CliffWalking-v1")}, "47"),
        ({"method": create_table_head(16)}, "one of rl's methods"),
        ({"method": create_learner(n_actions=3)}, "3 action values"),
        ({"method": create_learner(n_actions=None), "policy": rl.EpsilonGreedy()}, "n_actions=4"),
        ({"policy": "greedy"}, "must be a policy"),
        ({"policy": lambda obs: 0, "target_policy": rl.Uniform()}, "need the policy's probabilities"),
        ({"policy": rl.FixedPolicy([1, 0, 0, 0]), "target_policy": rl.Uniform()}, "never does"),
        ({"callback": print, "every": "epoch"}, "every"),
        ({"resume": True}, "needs the log_dir"),
    ],
)
def test_a_mistake_is_named_and_changes_no_weight(change, message):
    method = create_learner()
    with pytest.raises((ValueError, TypeError), match=message):
        rl.train(**{"env": make_frozen_lake(), "method": method, "steps": 10} | change)
    assert set(get_weights(method.head)) == {0.5}
