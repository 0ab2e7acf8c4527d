"""Each compiled environment against Gymnasium, step for step."""

import gymnasium as gym
import numpy as np
import pytest
from support import create_sgd

import rl_torch as rl
from rl_torch.envs.compiled import selection
from rl_torch.envs.compiled.mountain_car import MountainCar

pytestmark = pytest.mark.filterwarnings("ignore:No episode ended")

ENVIRONMENTS = [
    ("MountainCar-v0", {}, {}),
    ("MountainCar-v0", {"goal_velocity": 0.01}, {"force": 0.01}),
    ("CartPole-v1", {}, {}),
    ("CartPole-v1", {"sutton_barto_reward": True, "max_episode_steps": 15}, {"gravity": 5.0}),
    ("Acrobot-v1", {}, {}),
    ("Acrobot-v1", {}, {"torque_noise_max": 2.0, "LINK_MASS_2": 0.3}),
    ("FrozenLake-v1", {}, {}),
    ("FrozenLake8x8-v1", {"is_slippery": False}, {}),
    ("CliffWalking-v1", {"max_episode_steps": 50}, {}),
    ("Taxi-v4", {}, {}),
    ("Taxi-v4", {"is_rainy": True}, {}),
    ("rl_torch/RandomWalk1000-v0", {}, {}),
]


def make_env(name, options=None, attributes=None):
    env = gym.make(name, **options or {})
    vars(env.unwrapped).update(attributes or {})
    return env


def record_trajectory(env, steps, every):
    """What the compiled loop saw, and the state that it left the environment in."""
    space = env.observation_space
    head = rl.LinearValue(
        rl.OneHot(space.n)
        if space.shape == ()
        else rl.TileCoding.for_space(space, low=-1, high=1, per_dimension=True)
    )
    method, states = rl.TDLambda(head, create_sgd(head, 0.001), gamma=0.9, lam=0.5), []

    def record_state(result):
        inner = env.unwrapped
        state = inner.s if hasattr(inner, "s") else list(inner.state)
        states.append(
            (
                method.current_transition.next_obs.tolist(),
                method.current_transition.reward,
                state,
                inner.np_random.bit_generator.state,
            )
        )

    result = rl.train(env, method, steps=steps, seed=3, callback=record_state, every=every)
    return states, result.returns.tolist(), result.lengths.tolist(), head.weight.tolist()


@pytest.mark.parametrize(("name", "options", "attributes"), ENVIRONMENTS)
@pytest.mark.parametrize(("steps", "every"), [(60, 1), (3000, 777)])
def test_a_compiled_env_gives_the_real_trajectory(name, options, attributes, steps, every):
    compiled, real = make_env(name, options, attributes), gym.Wrapper(make_env(name, options, attributes))
    assert selection.get_compiled_env_class(compiled) and not selection.get_compiled_env_class(real)
    assert record_trajectory(compiled, steps, every) == record_trajectory(real, steps, every)


def test_a_compiled_env_is_used_only_for_the_exact_class_and_options():
    class Heavier(type(make_env("MountainCar-v0").unwrapped)):
        pass

    patched = make_env("MountainCar-v0")
    patched.unwrapped.step = patched.unwrapped.step
    others = [
        Heavier(),
        patched,
        make_env("Taxi-v4", {"fickle_passenger": True}),
        make_env("CartPole-v1", attributes={"kinematics_integrator": "semi-implicit"}),
        gym.wrappers.TransformReward(make_env("CartPole-v1"), np.negative),
    ]
    assert [selection.get_compiled_env_class(env) for env in others] == [None] * len(others)


def test_the_trial_notices_changed_dynamics():
    class Drifted(MountainCar):
        def read_env(self):
            super().read_env()
            self.gravity *= 1.001

    env = make_env("MountainCar-v0").unwrapped
    assert selection.matches_dynamics(env, MountainCar) and not selection.matches_dynamics(env, Drifted)


def test_a_table_changed_by_a_callback_is_read_again():
    env, head = make_env("FrozenLake-v1"), rl.LinearValue(rl.OneHot(16))

    def reward_every_action(result):
        for row in env.unwrapped.P.values():
            row.update({action: [(1.0, 0, 7.0, True)] for action in row})

    method = rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0.5)
    assert (
        rl.train(env, method, steps=200, callback=reward_every_action, every=100).returns[-99:].tolist()
        == [7] * 99
    )
