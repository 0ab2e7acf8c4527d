"""What an environment returns is read correctly, or raises an error with the cause and the remedy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from run_support import MINIMAL_LOGGING
from support import create_sgd, create_table_head

import rl_torch as rl

INTEGER_BOX, FLOAT_BOX = spaces.Box(0, 9, (1,), np.int64), spaces.Box(0, 9, (1,))


class ScriptedEnv(gym.Env):
    """Returns `results` in order, and then repeats the last."""

    def __init__(self, observation_space, start, *results, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.start, self.results, self.actions = start, list(results), []

    def reset(self, *, seed=None, options=None):
        return self.start

    def step(self, action):
        self.actions.append(action)
        return self.results.pop(0) if len(self.results) > 1 else self.results[0]


def create_td(head, engine="autograd", lr=1.0):
    return rl.TDLambda(head, create_sgd(head, lr), gamma=0.5, lam=0, engine=engine)


def learn_weights(space, obs, engine, size=1):
    """One update from zero weights with reward 1 and lr 1/8 leaves obs / 8 in the weights."""
    head = rl.MLPValue(size, hidden=()).double()
    torch.nn.init.zeros_(head.layers[0].weight), torch.nn.init.zeros_(head.layers[0].bias)
    env = ScriptedEnv(space, (obs, {}), (obs, 1.0, True, False, {}))
    rl.train(env, create_td(head, engine, lr=1 / 8), steps=1)
    return (8 * head.layers[0].weight[0]).tolist()


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (INTEGER_BOX, np.array([2.0]), [2]),
        (FLOAT_BOX, np.array([2], np.uint8), [2]),
        (FLOAT_BOX, [0.5], [0.5]),
        (FLOAT_BOX, torch.tensor([0.5], requires_grad=True), [0.5]),
        (spaces.Discrete(3, dtype=np.int32), np.int32(2), [2]),
        (spaces.Discrete(3), np.array(2), [2]),
        (spaces.Dict({"a": FLOAT_BOX, 0: spaces.Discrete(3)}), {"a": [0.5], 0: 2}, [2, 0.5]),
    ],
)
def test_observations_are_read_exactly(engine, space, obs, expected):
    assert learn_weights(space, obs, engine, len(expected)) == expected


@pytest.mark.parametrize(
    ("space", "valid", "invalid", "message"),
    [
        (INTEGER_BOX, np.array([1]), np.array([0.5]), "0.5 .* integer dtype.* float dtype"),
        (INTEGER_BOX, np.array([1.0]), np.array([0.5]), "0.5 .* integer dtype"),
        (INTEGER_BOX, np.array([1]), np.array([np.inf]), "not finite"),
        (spaces.Discrete(3), 1, 0.5, "0.5 .* integer dtype"),
        (spaces.Dict(a=INTEGER_BOX), {"a": [1]}, {"a": [0.5]}, "0.5 .* integer dtype"),
        (FLOAT_BOX, np.array([1]), np.array([np.nan]), "not finite"),
        (FLOAT_BOX, np.array([1.0]), np.array([np.nan]), "not finite"),
        (FLOAT_BOX, np.array([1.0]), np.array([1.0, 1.0]), r"shape \(2,\)"),
        (FLOAT_BOX, np.array([1.0]), np.array([[1.0]]), r"shape \(1, 1\)"),
        (FLOAT_BOX, np.array([1.0]), np.array(1.0), r"shape \(\)"),
        (FLOAT_BOX, np.array([1.0]), np.array([1j]), "made of numbers"),
        (FLOAT_BOX, np.array([1.0]), np.array(["1"]), "made of numbers"),
        (
            spaces.Dict(a=spaces.Dict(b=FLOAT_BOX)),
            {"a": {"b": [1.0]}},
            {"a": {"c": [1.0]}},
            r"shape \['a'\]\['c'\]: \(1,\), but .* \['a'\]\['b'\]: \(1,\)",
        ),
    ],
)
def test_an_invalid_observation_raises(engine, space, valid, invalid, message):
    env = ScriptedEnv(space, (valid, {}), (valid, 0.0, False, False, {}), (invalid, 0.0, False, False, {}))
    with pytest.raises(rl.EnvError, match=f"At step 2: .*{message}"):
        rl.train(env, create_td(rl.MLPValue(1, 2), engine), steps=2)


@given(
    observations=numpy_strategies.arrays(
        st.sampled_from([np.float32, np.float64]),
        st.tuples(st.just(5), st.integers(1, 30)),
        elements=st.floats(-8, 8, width=32),
    ),
    reward_type=st.sampled_from([float, np.float64]),
)
def test_a_method_receives_the_transitions_that_the_environment_returned(observations, reward_type):
    class TransitionRecorder(rl.Method):
        def update(self, t):
            actual.append((t.next_obs.tolist(), t.reward, t.terminated, t.truncated))
            return 0.0

    actual, head = [], rl.LinearValue(observations.shape[1])
    results = [(obs, reward_type(time), False, time == 2, {}) for time, obs in enumerate(observations)]
    env = ScriptedEnv(spaces.Box(-8, 8, observations.shape[1:]), (observations[0], {}), *results)
    rl.train(env, TransitionRecorder(head, create_sgd(head), gamma=1, engine="autograd"), steps=5)
    assert actual == [(obs.tolist(), *rest) for obs, *rest, _ in results]


def test_step_names_a_text_field():
    with pytest.raises(ValueError, match=r"'go' in obs\['mission'\].*FilterObservation"):
        create_td(create_table_head(1)).step({"direction": 0, "mission": "go"}, 0.0, None, True)


def test_step_reads_a_fraction_in_a_part_that_was_an_integer(engine):
    head = rl.MLPValue(2, hidden=()).double()
    torch.nn.init.zeros_(head.layers[0].weight), torch.nn.init.zeros_(head.layers[0].bias)
    method = create_td(head, engine)
    method.step({"a": 1, "b": 0.25}, 0.0, None, True)
    method.step({"a": 0.5, "b": 0.25}, 1.0, None, True)
    assert head.layers[0].weight.tolist() == [[0.5, 0.25]]


@pytest.mark.parametrize(
    "reward",
    [2, np.int32(2), np.float32(2), np.float16(2), np.array([2.0]), torch.tensor(2.0, requires_grad=True)],
)
@pytest.mark.parametrize("terminated", [True, np.True_, 1, 1.0, np.array([True]), torch.tensor(True)])
def test_rewards_and_flags_of_any_scalar_type(reward, terminated):
    env = ScriptedEnv(spaces.Discrete(1), (0, None), (None, reward, terminated, 0, None))
    assert rl.train(env, create_td(create_table_head(1)), steps=2).returns.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((0, np.ones(2), False, False, {}), "reward must be a finite number.*TransformReward"),
        ((0, np.nan, False, False, {}), "reward must be a finite number, got nan"),
        ((0, 1.0, (False, False), False, {}), r"terminated must be True or False, got \(False, False\)"),
        ((0, 1.0, False, np.zeros(2, bool), {}), "truncated must be True or False"),
        ((0, 1.0, False, {}, False), "step must return 5 values"),
        (None, "step must return 5 values"),
    ],
)
def test_an_invalid_step_result_raises(result, message):
    with pytest.raises(rl.EnvError, match=message):
        rl.train(ScriptedEnv(spaces.Discrete(1), (0, {}), result), create_td(create_table_head(1)), steps=1)


WRAPPERS = [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 5), gym.wrappers.RecordEpisodeStatistics]
WRAPPERS += [lambda env: gym.vector.SyncVectorEnv([lambda: env])]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize(
    ("start", "message"),
    [
        ((0, {}), r"step must return 5 values \(obs, reward, terminated, truncated, info\)"),
        (0, r"reset must return 2 values \(obs, info\)"),
    ],
)
def test_the_old_gym_api_raises(tmp_path, wrap, is_logged, start, message):
    env = wrap(ScriptedEnv(spaces.Discrete(1), start, (0, 1.0, False, {})))
    options = {"log_dir": tmp_path / "run", "logging": MINIMAL_LOGGING} if is_logged else {}
    with pytest.raises(rl.EnvError, match=message):
        rl.train(env, create_td(create_table_head(1)), steps=1, **options)


def test_an_environments_own_unpacking_error_propagates():
    class BuggyEnv(ScriptedEnv):
        def step(self, action):
            _, _, _, _, _ = range(4)

    with pytest.raises(ValueError, match=r"^not enough values to unpack"):
        rl.train(BuggyEnv(spaces.Discrete(1), (0, {})), create_td(create_table_head(1)), steps=1)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
@pytest.mark.parametrize("is_vector", [False, True])
def test_fixed_policy_in_discrete_spaces_of_any_dtype(dtype, is_vector):
    space = spaces.Discrete(2, dtype=dtype)
    env = ScriptedEnv(space, (dtype(0), {}), (dtype(1), 0.0, False, False, {}), action_space=space)
    stepped = gym.vector.SyncVectorEnv([lambda: env]) if is_vector else env
    with pytest.warns(rl.RunWarning, match="No episode ended"):
        rl.train(stepped, create_td(create_table_head(2)), rl.FixedPolicy([[0, 1], [1, 0]]), steps=3)
    assert env.actions == [1, 0, 0]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (
            spaces.Dict(image=FLOAT_BOX, mission=spaces.Text(9)),
            r"obs\['mission'\] is Text.*FilterObservation",
        ),
        (spaces.Dict(a=spaces.Tuple([spaces.Sequence(FLOAT_BOX)])), r"obs\['a'\]\[0\] is Sequence.*key 'a'"),
        (spaces.Dict(), "is empty|made of numbers"),
        (spaces.Text(9), "obs is Text.*TransformObservation"),
    ],
)
def test_an_unsupported_space_raises(space, message):
    with pytest.raises(ValueError, match=message):
        rl.train(ScriptedEnv(space, None), create_td(create_table_head(1)), steps=1)
    with pytest.raises(ValueError, match=message):
        rl.features.Raw.for_space(space)
