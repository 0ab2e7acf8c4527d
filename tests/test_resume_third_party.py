"""Real third-party environments resume exactly. Each test is skipped unless its package is installed."""

import os

import gymnasium as gym
import numpy as np
import pytest
from resume_harness import check_resume, create_prediction_run

from rl_torch.experiments.config.environments import make_env

RESUME_COUNT = int(os.environ.get("RL_TORCH_RESUME_COUNT", "10"))


def check_environment(directory, create_env, steps, lr=1e-4):
    stop_steps = np.linspace(0, steps, RESUME_COUNT + 2)[1:-1].astype(int).tolist()
    result = check_resume(directory, lambda: create_prediction_run(create_env(), lr=lr), steps, stop_steps)
    assert result.episodes >= 2


@pytest.mark.parametrize("game", ["Breakout", "Seaquest"])
def test_minatar(tmp_path, game):
    """Its sticky action outlives `reset`, and is made frequent here."""
    pytest.importorskip("minatar")
    check_environment(tmp_path, lambda: make_env(f"MinAtar/{game}-v1", 40, {"sticky_action_prob": 0.5}), 200)


def create_breakout(**options):
    env = gym.make("ALE/Breakout-v5", obs_type="ram", max_episode_steps=60, **options)
    return gym.wrappers.FrameStackObservation(env, 2)


@pytest.mark.parametrize("frameskip", [4, (2, 5)])
def test_ale(tmp_path, frameskip):
    pytest.importorskip("ale_py")
    check_environment(tmp_path, lambda: create_breakout(frameskip=frameskip), 300, lr=1e-9)


def test_ale_in_a_vector_environment(tmp_path):
    pytest.importorskip("ale_py")
    check_environment(tmp_path, lambda: gym.vector.SyncVectorEnv([create_breakout] * 2), 300, lr=1e-9)


def test_native_ale_vector_environment(tmp_path):
    ale_py = pytest.importorskip("ale_py")
    options = {"img_height": 8, "img_width": 8, "stack_num": 1, "max_num_frames_per_episode": 200}
    options |= {"repeat_action_probability": 0.25, "num_threads": 1}
    check_environment(tmp_path, lambda: ale_py.AtariVectorEnv("breakout", 2, **options), 300, lr=1e-9)


@pytest.mark.parametrize(
    "env_id", ["MiniGrid-DoorKey-5x5-v0", "MiniGrid-Dynamic-Obstacles-6x6-v0", "BabyAI-GoToLocal-v0"]
)
def test_minigrid(tmp_path, env_id):
    wrappers = pytest.importorskip("minigrid.wrappers")

    def create_env():
        return wrappers.ImgObsWrapper(wrappers.ActionBonus(gym.make(env_id, max_episode_steps=50)))

    check_environment(tmp_path, create_env, 300)


@pytest.mark.parametrize("options", [{"enable_wind": True}, {"continuous": True}])
def test_box2d(tmp_path, options):
    pytest.importorskip("Box2D")
    check_environment(tmp_path, lambda: gym.make("LunarLander-v3", **options), 300)
