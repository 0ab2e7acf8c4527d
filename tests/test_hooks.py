"""An override equals the built-in method given the same data, or it raises."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import (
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

GAMMA, LAM = 0.9, 0.8
TRACE_METHODS = [
    *(rl.TDLambda, rl.TrueOnlineTDLambda, rl.SwiftTD, rl.EmphaticTDLambda, rl.DifferentialTDLambda),
    *(rl.TDRC, rl.TDC, rl.QRC, rl.LSTD),
]
FORWARD_VIEWS = [rl.GradientMC, rl.NStepTD, rl.DifferentialNStepTD, rl.LambdaReturn, rl.TruncatedLambdaReturn]
METHODS = TRACE_METHODS + FORWARD_VIEWS
TRUE_ONLINE = (rl.TrueOnlineTDLambda, rl.SwiftTD)
DATA = create_episodes(terminating=False)


def create_method(cls, hooks=None, head=None, optimizer=None, engine="autograd", lr=0.02, **settings):
    head = create_tile_head(3) if head is None else head
    defaults = {"gamma": GAMMA, "engine": engine}
    defaults |= {"lam": LAM} if issubclass(cls, rl.TDLambda | rl.LambdaReturn) else {}
    defaults |= {"n": 3} if issubclass(cls, rl.NStepTD | rl.TruncatedLambdaReturn) else {}
    parts = (
        [head]
        if cls is rl.LSTD
        else [head, optimizer(head.parameters()) if optimizer else create_sgd(head, lr)]
    )
    return (type("Custom", (cls,), hooks) if hooks else cls)(*parts, **defaults | settings)


def learn_weights(cls, hooks=None, data=DATA, **options):
    step_through(method := create_method(cls, hooks, **options), data, control=True)
    assert get_weights(method.head).any()
    return get_weights(method.head)


def transform_steps(**functions):
    return [
        [s._replace(**{name: f(s) for name, f in functions.items()}) for s in episode] for episode in DATA
    ]


def assert_same(actual, expected):
    assert_allclose(actual, expected, atol=1e-10, equal_nan=False)


def get_name(cls):
    return cls.__name__


@pytest.mark.parametrize("cls", METHODS, ids=get_name)
class TestEveryMethod:
    def test_reward(self, cls):
        actual = learn_weights(cls, {"reward": lambda self, t: 2 * t.reward + t.obs[0]})
        assert_same(
            actual, learn_weights(cls, data=transform_steps(reward=lambda s: 2 * s.reward + s.obs[0]))
        )

    def test_next_value(self, cls):
        """Adding c to it adds γc to each target that bootstraps. Any other method must differ somehow."""
        actual = learn_weights(cls, {"next_value": lambda self, t: cls.next_value(self, t) + 0.01})
        if issubclass(cls, rl.TDLambda | rl.LambdaReturn):
            assert_same(
                actual, learn_weights(cls, data=transform_steps(reward=lambda s: s.reward + GAMMA * 0.01))
            )
        assert 1e-6 < np.abs(actual - learn_weights(cls)).max() < 0.1

    def test_weight(self, cls):
        hooks = {"weight": lambda self, t: 0.5}
        if cls in TRUE_ONLINE:
            with pytest.raises(TypeError, match="overrides weight, which would have no effect"):
                create_method(cls, hooks)
        elif cls is rl.LSTD:  # (εI + A/2)⁻¹ b/2
            assert_same(learn_weights(cls, hooks), learn_weights(cls, epsilon=2.0))
        elif issubclass(cls, rl.TDRC):  # whose weight decay is not weighted
            assert_same(learn_weights(cls, hooks, beta=0), learn_weights(cls, lr=0.01, beta=0))
        else:
            halved = {"beta": 0.005} if "Differential" in cls.__name__ else {}
            assert_same(learn_weights(cls, hooks), learn_weights(cls, lr=0.01, **halved))

    def test_update(self, cls):
        hooks = {"update": lambda self, t: cls.update(self, t._replace(reward=1.0))}
        assert_same(learn_weights(cls, hooks), learn_weights(cls, data=transform_steps(reward=lambda s: 1.0)))

    def test_get_trace_coefficient(self, cls):
        hooks = {"get_trace_coefficient": lambda self, t: 0.5 * t.greedy}
        if issubclass(cls, rl.GradientMC | rl.NStepTD):
            with pytest.raises(TypeError, match="overrides get_trace_coefficient"):
                create_method(cls, hooks)
        elif cls is rl.EmphaticTDLambda:  # the coefficient is the ratio, in the follow-on trace too
            assert_same(
                learn_weights(cls, hooks), learn_weights(cls, data=transform_steps(ratio=lambda s: 0.5))
            )
        else:
            assert_same(learn_weights(cls, hooks), learn_weights(cls, lam=LAM / 2))

    def test_end_episode(self, cls):
        def end_episode(self):
            cls.end_episode(self)
            self.episode_count += 1

        step_through(
            method := create_method(cls, {"end_episode": end_episode, "episode_count": 0}), DATA, True
        )
        assert method.episode_count == len(DATA)


@pytest.mark.parametrize("cls", TRACE_METHODS, ids=get_name)
class TestTraceMethods:
    def test_target(self, cls):
        actual = learn_weights(cls, {"target": lambda self, t: 1.0 + self.gamma * self.next_value(t)})
        assert_same(actual, learn_weights(cls, data=transform_steps(reward=lambda s: 1.0)))

    def test_trace_decay(self, cls):
        assert_same(
            learn_weights(cls, {"trace_decay": lambda self, t: self.gamma * 0.3}), learn_weights(cls, lam=0.3)
        )


@pytest.mark.parametrize("cls", FORWARD_VIEWS, ids=get_name)
def test_target_of_a_forward_view(cls):
    """With γ = 0, the built-in target is the reward."""
    hooks = {"target": lambda self, t, *later: 2 * (t[0] if isinstance(t, rl.Window) else t).reward}
    assert_same(
        learn_weights(cls, hooks, gamma=0),
        learn_weights(cls, data=transform_steps(reward=lambda s: 2 * s.reward), gamma=0),
    )


@pytest.mark.parametrize("cls", [rl.TDRC, rl.TDC, rl.LSTD], ids=get_name)
def test_get_next_value_derivative(cls):
    hooks = {
        "next_value": lambda self, t: 0.5 * cls.next_value(self, t),
        "get_next_value_derivative": lambda self, t, a: 0.5 * cls.get_next_value_derivative(self, t, a),
    }
    assert_same(learn_weights(cls, hooks, lam=0.4), learn_weights(cls, gamma=GAMMA / 2, lam=0.8))


def test_interest():
    actual = learn_weights(rl.EmphaticTDLambda, {"interest": lambda self, t: 0.5})
    assert_same(actual, learn_weights(rl.EmphaticTDLambda, lr=0.01))


@pytest.mark.parametrize("cls", [rl.TrueOnlineTDLambda, rl.TDRC, rl.LSTD], ids=get_name)
def test_a_method_without_replacing_traces_rejects_them(cls):
    with pytest.raises(ValueError, match="trace must be one of 'accumulating'"):
        create_method(cls).trace = "replacing"


def test_the_settings_of_tdrc_can_be_assigned(engine):
    method = create_method(rl.TDRC, engine=engine)
    method.beta, method.error_lr = 0.3, 0.01
    step_through(method, DATA, control=True)
    assert_same(get_weights(method.head), learn_weights(rl.TDRC, beta=0.3, error_lr=0.01))


class Retrace(rl.TDLambda):
    def get_trace_coefficient(self, t):
        return min(1.0, t.ratio)


def test_retrace_truncates_the_ratio(engine):
    method = Retrace(head := create_table_head(2, 2), create_sgd(head, 0), gamma=1.0, lam=1.0, engine=engine)
    method.step(0, 0.0, 1, False, action=0, next_action=0)
    method.step(1, 0.0, 0, False, action=0, next_action=0, ratio=4.0)
    assert method.traces["weight"][0].tolist() == [1.0, 1.0]  # γλ·min(1, 4), and the new gradient


class Shaped(rl.TDLambda):
    """All the hooks at once, so that they compile once."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.reward_calls = 0

    def reward(self, t):
        self.reward_calls += 1
        return 1e7

    def trace_decay(self, t):
        return 0.0

    def next_value(self, t):
        return 0.5 * super().next_value(t)

    def weight(self, t):
        return 0.5


@pytest.mark.parametrize(
    ("requested", "optimizer"),
    [("autograd", rl.optim.Adaptive), ("autograd", rl.optim.Intentional), ("compiled", rl.optim.Adaptive)],
)
def test_statistics_and_optimizers_follow_the_hooks(requested, optimizer):
    head = create_mlp_head(3, scale_rewards=True)
    method = Shaped(head, optimizer(head.parameters()), gamma=GAMMA, lam=LAM, engine=requested)
    step_through(method, transform_steps(reward=lambda s: 0.0), control=True)
    expected = learn_weights(
        rl.TDLambda,
        {"weight": Shaped.weight},
        transform_steps(reward=lambda s: 1e7, next_ratio=lambda s: 0.5),
        head=create_mlp_head(3, scale_rewards=True),
        optimizer=optimizer,
        lam=0.0,
    )
    assert_allclose(get_weights(head), expected, atol=1e-7)
    assert method.reward_calls == sum(map(len, DATA))


@pytest.mark.parametrize("cls", [rl.TDRC, rl.DifferentialTDLambda, *FORWARD_VIEWS], ids=get_name)
def test_the_reward_scale_follows_an_overridden_reward(cls):
    actual, expected = (
        learn_weights(
            cls,
            hooks,
            transform_steps(reward=lambda s, r=reward: r),
            head=create_mlp_head(3, scale_rewards=True),
            lr=1e-3,
        )
        for hooks, reward in (({"reward": lambda self, t: 1.0}, 0.0), (None, 1.0))
    )
    assert_same(actual, expected)


@pytest.mark.parametrize("base", [rl.TDLambda, rl.Method], ids=get_name)
def test_td_lambda_written_out_equals_the_built_in_under_a_trace_optimizer(base):
    def update(self, t):
        target = self.reward(t) + self.gamma * self.next_value(t)
        error = target - self.ops.accumulate(t.obs, t.action, self.trace_decay(t))
        self.ops.apply(error)
        return error

    hooks = {"update": update, "trace_decay": lambda self, t: GAMMA * 0.3}
    actual = learn_weights(base, hooks, head=create_mlp_head(3), optimizer=rl.optim.Intentional)
    assert_same(
        actual, learn_weights(rl.TDLambda, head=create_mlp_head(3), optimizer=rl.optim.Intentional, lam=0.3)
    )


class Wrapping(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, obs):
        return self.inner(obs)


@pytest.mark.parametrize("wrap", [nn.Sequential, Wrapping])
def test_a_nested_head_equals_the_bare_one(engine, wrap):
    heads = [create_mlp_head(3, normalize=True, scale_rewards=True) for _ in range(2)]
    assert_same(
        learn_weights(rl.TDLambda, head=wrap(heads[0]), engine=engine),
        learn_weights(rl.TDLambda, head=heads[1]),
    )
    assert_same(heads[0].observation_moments.mean, heads[1].observation_moments.mean)


def test_a_nested_head_normalizes_its_own_input_unless_it_is_frozen():
    class Scaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.trained, self.prior = (
                create_mlp_head(3, normalize=True),
                create_mlp_head(3, normalize=True).requires_grad_(False),
            )

        def forward(self, obs):
            return self.trained(10 * obs) + self.prior(obs)

    learn_weights(rl.TDLambda, head=(head := Scaling()), engine="auto")
    observations = [obs for episode in DATA for obs in (episode[0].obs, *(s.next_obs for s in episode))]
    assert_same(head.trained.observation_moments.mean, 10 * np.mean(observations, axis=0))
    assert head.prior.observation_moments.count == 0
    with pytest.raises(rl.CompileError, match="its input is not the observation"):
        learn_weights(rl.TDLambda, head=Scaling(), engine="compiled")


class Recurrent(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.cell, self.output, self.style, self.state = nn.GRUCell(2, 4), nn.Linear(4, 1), style, None
        self.register_buffer("memory", torch.zeros(1, 4))
        self.history = []
        nn.init.zeros_(self.output.weight)  # which hides the state from the output

    def forward(self, obs):
        previous = {"attribute": self.state, "buffer": self.memory.clone()}.get(self.style)
        hidden = self.cell(obs, self.history[-1] if self.style == "list" and self.history else previous)
        self.state = hidden.detach()
        self.memory.copy_(self.state)
        self.history.append(self.state)
        return self.output(
            nn.functional.dropout(hidden) + np.random.default_rng().normal() * (not self.style)
        )


@pytest.mark.parametrize("style", ["attribute", "buffer", "list"])
def test_a_recurrent_head_is_rejected_and_left_unchanged(style):
    head = Recurrent(style)
    with pytest.raises(ValueError, match=r"Recurrent heads are not supported.*FrameStackObservation"):
        step_through(create_method(rl.TDLambda, head=head, engine="auto"), DATA)
    assert (head.state, head.history, head.memory.any()) == (None, [], False)


@pytest.mark.parametrize("style", ["unused", None])
def test_a_head_may_record_its_activations_and_be_random(style):
    head = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), Recurrent(style))
    assert np.isfinite(step_through(create_method(rl.TDLambda, head=head, engine="auto"), DATA)).all()


@pytest.mark.parametrize("schedule", [rl.LinearSchedule(1.0, 0.5, 1000), lambda step: 1.0])
def test_assigning_epsilon_ends_its_schedule(engine, schedule):
    env, head, policy = gym.make("FrozenLake-v1"), create_table_head(16, 4), rl.EpsilonGreedy(schedule)
    values = []

    def callback(result):
        values.append(policy.epsilon)
        policy.epsilon = {20: 0.0, 40: rl.LinearSchedule(0.25, 0.25, 1)}.get(result.steps, policy.epsilon)

    method = create_method(rl.TDLambda, head=head, engine=engine)
    rl.train(env, method, policy, steps=60, callback=callback, every=20)
    assert values[0] > 0.9 and values[1:] == [0.0, 0.25] and policy.schedule is None


def test_assigning_a_table_takes_effect(engine):
    env, policy = gym.make("rl_torch/RandomWalk5-v0"), rl.FixedPolicy([1.0, 0.0])
    method = create_method(rl.TDLambda, head=create_table_head(5), engine=engine)

    def turn_right(result):
        policy.table = [0.0, 1.0]

    result = rl.train(env, method, policy, episodes=3, callback=turn_right, every="episode")
    assert result.returns.tolist() == [0, 1, 1]


class Counting(rl.TDLambda):
    total_reward = 0.0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.count, self.sync_count, self.action_counts, self.errors = 0, 0, np.zeros(2), []
        self.scratch = np.zeros(4)

    def update(self, t):
        self.count += 1
        self.sync_count += self.count % 10 == 0
        self.scratch[:], self.current_action = t.obs, t.action
        self.total_reward += t.reward + 0 * self.ops.value(t.obs, t.action)
        self.errors.append(super().update(t))
        assert np.array_equal(self.scratch, t.obs) and self.current_action == t.action
        self.action_counts[t.action] += 1
        return self.errors[-1]


def train_vector(method, steps=200):
    return rl.train(gym.make_vec("CartPole-v1", 4), method, rl.EpsilonGreedy(0.5), steps=steps)


def create_cartpole_head():
    return rl.LinearValue(4, 2).double()


def test_attributes_count_the_transitions_of_all_environments():
    method = Counting(head := create_cartpole_head(), create_sgd(head, 0.01), gamma=GAMMA, lam=LAM)
    steps = train_vector(method).steps
    assert method.count == method.total_reward == method.action_counts.sum() == len(method.errors) == steps
    assert method.sync_count == steps // 10


@pytest.mark.parametrize("declaration", ["end_episode", "episode_attributes"])
def test_episode_state_is_kept_for_each_environment(declaration):
    """Emphatic TD(λ), with its follow-on trace as a plain attribute."""

    def weight(self, t):
        self.followed = GAMMA * self.followed * (self.episode_length > 1 or declaration == "end_episode") + 1
        return LAM + (1 - LAM) * self.followed

    def end_episode(self):
        rl.TDLambda.end_episode(self)
        self.followed, self.episode_count = 0.0, self.episode_count + 1

    members = {"end_episode": end_episode, "episode_attributes": ("followed",)}
    hooks = {"weight": weight, "followed": 0.0, "episode_count": 0, declaration: members[declaration]}
    custom = create_method(rl.TDLambda, hooks, create_cartpole_head(), lr=1e-3)
    builtin = create_method(rl.EmphaticTDLambda, None, create_cartpole_head(), lr=1e-3)
    episode_count = train_vector(custom).episodes
    train_vector(builtin)
    assert_same(get_weights(custom.head), get_weights(builtin.head))
    assert episode_count > 4 and custom.episode_count == episode_count * (declaration == "end_episode")


def test_an_optimizers_attributes_and_hooks_work_in_a_vector_run():
    class Annealed(rl.optim.TraceOptimizer):
        def __init__(self, params):
            super().__init__(params, 0.01)
            self.update_count, self._power = 0, 0.5

        def update(self, ops, error):
            self.update_count += 1
            ops.move(error / math.pow(self.update_count, self._power))

    method, calls = create_method(rl.TDLambda, None, create_cartpole_head(), Annealed), []
    method.optimizer.register_step_post_hook(lambda *arguments: calls.append(1))
    with pytest.warns(rl.RunWarning, match="No episode ended"):
        train_vector(method, steps=20)
    assert (method.optimizer.update_count, len(calls)) == (5, 20)
    assert copy.deepcopy(method.optimizer).update_count == 5
