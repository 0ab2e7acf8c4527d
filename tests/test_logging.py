"""What a run writes to TensorBoard, episodes.csv and summary.json."""

import io
import json

import gymnasium as gym
import matplotlib.image
import numpy as np
import pytest
from pytest import approx
from run_support import MINIMAL_LOGGING, FaultyEnv, read_curves
from support import create_sgd, create_table_head, get_weights

import rl_torch as rl


def test_each_point_is_the_mean_since_the_previous_point(tmp_path, engine):
    method = rl.TDLambda(
        head := create_table_head(16, 4, fill=1), create_sgd(head), gamma=0.9, lam=0.8, engine=engine
    )
    env = gym.make("FrozenLake-v1", max_episode_steps=6)
    result = rl.train(
        env, method, rl.EpsilonGreedy(0.5), steps=100, log_dir=tmp_path, logging=MINIMAL_LOGGING
    )
    curves, steps = read_curves(tmp_path), [20, 40, 60, 80, 100]
    assert {tag: [step for step, _ in curve] for tag, curve in curves.items()} == dict.fromkeys(curves, steps)
    columns = {"episodic_return": result.returns, "episodic_length": result.lengths}
    for tag, column in (columns | {"truncated_share": result.truncated}).items():
        means = [column[(step - 20 < result.end_steps) & (result.end_steps <= step)].mean() for step in steps]
        assert [value for _, value in curves[f"charts/{tag}"]] == approx(means)
    last = {tag: curve[-1][1] for tag, curve in curves.items()}
    assert (last["charts/epsilon"], last["charts/learning_rate"]) == approx((0.5, 0.1))
    assert last["norms/weights"] == approx(np.linalg.norm(get_weights(head)))
    assert last["norms/traces"] == approx(np.linalg.norm(method.traces["weight"])) and last["norms/traces"]

    header, *rows = (tmp_path / "episodes.csv").read_text().splitlines()
    assert header == "episode,step,return,length,truncated"
    columns = range(1, 101), result.end_steps, result.returns, result.lengths, result.truncated
    assert [tuple(map(float, row.split(","))) for row in rows] == list(zip(*columns, strict=False))
    summary = json.loads((tmp_path / "summary.json").read_text())
    expected = {"status": "finished", "steps": 100, "episodes": result.episodes, "engine": engine}
    assert summary.items() >= expected.items() and summary["versions"]["rl_torch"] == rl.__version__


def create_frozen_method(head, engine="autograd", gamma=1):
    return rl.TDLambda(head, create_sgd(head, 0), gamma=gamma, lam=0, engine=engine)


def test_td_error_is_the_mean_absolute_error(tmp_path):
    env = gym.wrappers.TransformReward(FaultyEnv(), lambda reward: -0.1 * reward)
    result = rl.train(
        env, create_frozen_method(rl.LinearValue(2)), steps=10, log_dir=tmp_path, logging=MINIMAL_LOGGING
    )
    assert [value for _, value in read_curves(tmp_path)["losses/td_error"]] == approx([0.1] * 5)
    assert np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1)[0, 2] == result.returns[0]


def test_exact_value_error_is_logged(tmp_path, engine):
    """From zero weights. The walk's values are k/6, and its states are visited as 1 : 2 : 3 : 2 : 1."""
    env, options = gym.make("rl_torch/RandomWalk5-v0"), rl.Logging(points=2, pictures=False)
    result = rl.train(
        env, create_frozen_method(create_table_head(5), engine), steps=40, log_dir=tmp_path, logging=options
    )
    expected = np.sqrt(np.average((np.arange(1, 6) / 6) ** 2, weights=[1, 2, 3, 2, 1]))
    assert read_curves(tmp_path)["value_error/root_on_policy"] == [
        (20, approx(expected)),
        (40, approx(expected)),
    ]
    assert result.value_error == approx(expected)


def test_sampled_value_error_does_not_affect_the_run(tmp_path):
    """With γ=0 every value of CartPole is its reward, 1."""

    def run_training(**options):
        env = gym.make("CartPole-v1")
        return rl.train(
            env,
            create_frozen_method(rl.LinearValue(4), gamma=0),
            lambda _: env.action_space.sample(),
            steps=60,
            **options,
        )

    assert run_training(log_dir=tmp_path).lengths.tolist() == run_training().lengths.tolist()
    assert read_curves(tmp_path)["value_error/root_sampled_on_policy"][-1] == (60, approx(1))


def read_value_plot(directory, env, head):
    rl.train(
        env, create_frozen_method(head), steps=20, log_dir=directory, logging=rl.Logging(1, value_error=False)
    )
    [(step, image)] = read_curves(directory)["value_function"]
    pixels = matplotlib.image.imread(io.BytesIO(image.encoded_image_string))
    assert (step, pixels.shape[:2]) == (20, (image.height, image.width))
    return pixels


@pytest.mark.parametrize("axis", [0, 1])
def test_value_plot_varies_along_each_axis(tmp_path, axis):
    head = rl.LinearValue(rl.Raw(2, constant=False))
    head.weight.data[0, axis] = 1
    green = read_value_plot(tmp_path, FaultyEnv(), head)[..., 1]  # it rises with the value
    low, middle, high = green[[380, 250, 120], 330] if axis else green[250, [200, 330, 460]]
    assert low < middle < high


def test_value_plot_needs_one_or_two_dimensions(tmp_path):
    walk = gym.make("rl_torch/RandomWalk5-v0", max_episode_steps=5)
    assert read_value_plot(tmp_path / "walk", walk, create_table_head(5)).std() > 0
    options = {"log_dir": tmp_path / "cart", "logging": rl.Logging(1, value_error=False)}
    rl.train(
        gym.make("CartPole-v1", max_episode_steps=5),
        create_frozen_method(rl.LinearValue(4)),
        steps=5,
        **options,
    )
    assert "value_function" not in read_curves(tmp_path / "cart")
