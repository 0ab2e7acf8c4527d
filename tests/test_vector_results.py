"""The seeds that a vector environment receives, and the forms in which it may return results."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from run_support import MINIMAL_LOGGING
from support import create_sgd, create_table_head

import rl_torch as rl
from rl_torch.runtime.vector_source import derive_env_seed


def create_td(head, lr=0.01, **settings):
    return rl.TDLambda(head, create_sgd(head, lr), **{"gamma": 0.5, "lam": 0} | settings)


class StartRecorder(gym.vector.VectorWrapper):
    def reset(self, **arguments):
        obs, info = super().reset(**arguments)
        self.starts = {tuple(row) for row in obs}
        return obs, info


@pytest.mark.filterwarnings("ignore:No episode ended")
@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_different_seeds_share_no_start_state(vectorization_mode):
    starts = set()
    for seed in (0, 1, 2, 2**40):
        env = StartRecorder(gym.make_vec("CartPole-v1", 8, vectorization_mode))
        rl.train(env, create_td(rl.LinearValue(4)), steps=8, seed=seed)
        starts |= env.starts
    assert len(starts) == 4 * 8


@given(st.lists(st.integers(0, 10**5), min_size=2, max_size=2, unique=True), st.integers(2, 4096))
def test_seed_blocks_are_disjoint(seeds, num_envs):
    first, second = (derive_env_seed(seed, num_envs) for seed in seeds)
    assert abs(first - second) >= num_envs


@given(st.integers(0, 2**62), st.integers(2, 4096), st.integers(0, 10**9))
def test_seeds_fit_in_int32(seed, num_envs, steps):
    assert 0 <= derive_env_seed(seed, num_envs, steps) <= 2**31 - num_envs


class SeededReward(gym.Env):
    """The seed of the first reset sets the reward of all episodes, as it may set a maze's layout."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.reward = seed + 1.0
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, self.reward, self.time == 3, False, {}


def train_seeded_reward(run_directory, steps, resume=False):
    env, method = SyncVectorEnv([SeededReward] * 2), create_td(create_table_head(1))
    return rl.train(
        env, method, steps=steps, seed=5, log_dir=run_directory, logging=MINIMAL_LOGGING, resume=resume
    )


def test_resume_resets_with_the_seeds_of_the_first_run(tmp_path):
    train_seeded_reward(tmp_path, 10)
    result = train_seeded_reward(tmp_path, 18, resume=True)
    assert result.returns.tolist() == [3 * 11, 3 * 12] * 3  # the seeds are 5 * 2 and 5 * 2 + 1


def test_a_run_of_format_1_resumes_with_its_own_seeds(tmp_path):
    """The fixture is `train_seeded_reward(directory, 10)` under format 1, which used the seeds 5 and 6."""
    shutil.copytree(Path(__file__).parent / "fixtures" / "format_1_vector_seeds", tmp_path / "run")
    for steps in (14, 18):
        result = train_seeded_reward(tmp_path / "run", steps, resume=True)
    assert result.returns.tolist() == [3 * 6, 3 * 7] * 3


class NativeVectorEnv(gym.vector.VectorEnv):
    """Each step pays 1 and is truncated in state 1. It resets to state 0 in the same step, as ALE's does."""

    num_envs = 2
    single_observation_space, single_action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, info, mode=AutoresetMode.SAME_STEP, shape=(2,)):
        self.info, self.metadata, self.shape = info, {"autoreset_mode": mode}, shape

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, int), {}

    def step(self, actions):
        truncated = np.ones(self.shape, bool)
        return np.zeros(2, int), np.ones(self.shape, np.int32), ~truncated, truncated, self.info


def learn_start_value(env):
    head = create_table_head(2)
    head.weight.data[0, 1] = 10
    rl.train(env, create_td(head, lr=1.0), steps=2)
    return head.weight[0, 0].item()


FINAL_OBS = {"final_obs": np.ones(2, int)}


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: NativeVectorEnv(FINAL_OBS),
        lambda: NativeVectorEnv(FINAL_OBS, "SameStep"),
        lambda: NativeVectorEnv(FINAL_OBS, shape=(2, 1)),
        lambda: NativeVectorEnv({"final_observation": np.ones(2, int), "final_info": np.array([{}, None])}),
        lambda: gym.wrappers.vector.DictInfoToList(NativeVectorEnv(FINAL_OBS)),
    ],
)
def test_same_step_autoreset_bootstraps_from_final_obs(create_env):
    assert learn_start_value(create_env()) == 1 + 0.5 * 10  # reward + gamma * V(final)


def test_the_instances_autoreset_mode_overrides_shared_metadata():
    env = NativeVectorEnv(FINAL_OBS, AutoresetMode.NEXT_STEP)
    env.autoreset_mode = AutoresetMode.SAME_STEP
    assert learn_start_value(env) == 1 + 0.5 * 10


class ReusedArray(gym.Env):
    observation_space, action_space = gym.spaces.MultiDiscrete([2]), gym.spaces.Discrete(2)

    def __init__(self):
        self.obs = np.zeros(1, int)

    def reset(self, *, seed=None, options=None):
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        self.obs[0] = 1
        return self.obs, 1.0, False, True, {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_reset_does_not_overwrite_the_final_observation(mode):
    assert learn_start_value(SyncVectorEnv([ReusedArray] * 2, autoreset_mode=mode)) == 1 + 0.5 * 10


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (NativeVectorEnv({}), r'no info\["final_obs"\]'),
        (NativeVectorEnv(FINAL_OBS, AutoresetMode.NEXT_STEP), r"was reset in the last step.*autoreset_mode"),
        (NativeVectorEnv({}, AutoresetMode.NEXT_STEP), r"ended an episode in the step after.*autoreset_mode"),
        (NativeVectorEnv(FINAL_OBS, shape=(2, 3)), r"reward must have shape \(2,\).*\(2, 3\)"),
    ],
)
def test_an_unreadable_result_raises(env, message):
    with pytest.raises(rl.EnvError, match=message):
        rl.train(env, create_td(create_table_head(2)), steps=4)


def test_asynchronous_batches_raise():
    env = NativeVectorEnv(FINAL_OBS)
    env.batch_size = 1
    with pytest.raises(ValueError, match="batch_size equal to num_envs"):
        rl.train(env, create_td(create_table_head(2)), steps=4)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ale_vector_environment(mode):
    ale_py = pytest.importorskip("ale_py")
    options = {"img_height": 8, "img_width": 8, "max_num_frames_per_episode": 40, "noop_max": 0}
    options |= {"use_fire_reset": False, "num_threads": 1}
    env = ale_py.AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)
    ale_py.AtariVectorEnv("pong", 1, autoreset_mode=AutoresetMode.NEXT_STEP)  # overwrites env.metadata
    result = rl.train(env, create_td(rl.LinearValue(4 * 8 * 8), lr=1e-9), steps=40, seed=2**31)
    assert result.lengths.tolist() == [40 // 4] * 4  # frames / frameskip
