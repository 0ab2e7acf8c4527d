"""How a config reads an environment's id, its arguments and its observation space."""

import importlib.util
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.envs.toy_text import FrozenLakeEnv
from run_support import LOGGING_OVERRIDES, read_checkpoint, run_cli
from support import create_sgd, get_weights

import rl_torch as rl
from rl_torch.experiments.config import defaults
from rl_torch.experiments.config.parsing import ConfigError, parse_arguments, read_config
from rl_torch.experiments.experiment import Experiment


def create_experiment(*overrides):
    return Experiment(parse_arguments([*overrides, "engine=autograd"]))


def create_image_experiment(shape, *overrides):
    return create_experiment("env.id=image_env:Image-v0", f"env.kwargs.shape={shape}", *overrides)


@pytest.mark.parametrize(
    ("shape", "overrides", "channel_count"),
    [
        ((4, 11, 11), [], 4),
        ((4, 11, 11), ["head.kind=conv"], 4),
        ((4, 11, 11), ["head.channels_first=false"], 11),
        ((11, 11, 4), [], 4),
        ((1, 10, 10), [], 1),
        ((3, 6, 7), [], 3),
        ((6, 7, 3), [], 3),
        ((20, 8, 8), [], 20),
        ((8, 8, 20), [], 20),
    ],
)
def test_channel_axis_follows_the_shape(shape, overrides, channel_count):
    experiment = create_image_experiment(shape, *overrides)
    assert experiment.head.layers[0].in_channels == channel_count
    assert Experiment(tomllib.loads(experiment.text)).head.layers[0].in_channels == channel_count


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
def test_large_image_is_large_in_either_order(shape):
    assert not defaults.is_small_image(spaces.Box(0, 255, shape, np.uint8))


def test_channels_first_learns_as_channels_last_does_on_transposed_images(engine):
    images, learned = np.random.default_rng(0).random((4, 2, 4, 5)), []
    for channels_first, observations in ((True, images), (False, images.transpose(0, 2, 3, 1))):
        torch.manual_seed(0)
        head = rl.ConvValue(observations.shape[1:], 2, 3, channels_first=channels_first).double()
        method = rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0.5, engine=engine)
        for time in range(3):
            method.step(observations[time], 1.0, observations[time + 1], False)
        learned.append(get_weights(head))
    np.testing.assert_allclose(*learned, atol=1e-12)


def test_conv_head_of_format_1_stays_channels_last(tmp_path):
    """The fixture is 6 steps on images of shape (3, 5, 5), which format 1 read as 5 channels."""
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "format_1_conv", tmp_path / "run")
    for steps in (9, 12):
        loaded, rebuilt = rl.load(run), Experiment(read_config(run / "config.toml")).head
        rebuilt.load_state_dict(loaded.state_dict())
        images = torch.rand(2, 3, 5, 5)
        assert loaded.layers[0].in_channels == 5 and torch.equal(loaded(images), rebuilt(images))
        assert run_cli("resume", run, f"steps={steps}").status == 0


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_unbounded_integer_box_gets_no_tiles(dtype):
    assert defaults.choose_features_kind(spaces.Box(-np.inf, np.inf, (2,), dtype)) is None


class OptionsEnv(FrozenLakeEnv):
    def __init__(self, label="a", mode: Literal["on", "off"] | None = None, options=None, **kwargs):
        super().__init__(**kwargs)
        self.label, self.mode = label, mode


class MissionEnv(gym.Env):
    """Has a text field, as MiniGrid's environments do."""

    observation_space = spaces.Dict(direction=spaces.Discrete(4), mission=spaces.Text(9))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"direction": 0, "mission": "go"}, {}

    def step(self, action):
        return {"direction": 1, "mission": "go"}, 1.0, True, False, {}


@pytest.fixture(autouse=True)
def register_envs(monkeypatch):
    creators = {"Options-v0": OptionsEnv, "Factory-v0": lambda **kwargs: OptionsEnv(**kwargs)}
    for id, creator in (creators | {"Mission-v0": MissionEnv}).items():
        monkeypatch.setitem(gym.registry, id, EnvSpec(id, creator))


@pytest.mark.parametrize("id", ["FrozenLake-v1", "Options-v0", "Factory-v0"])
@pytest.mark.parametrize("text", ["FALSE", "no", "off", '"false"', "flase"])
def test_string_for_a_boolean_argument_raises(id, text):
    with pytest.raises(ConfigError, match=r"env\.kwargs\.is_slippery must be true or false"):
        create_experiment(f"env.id={id}", f"env.kwargs.is_slippery={text}")


@pytest.mark.parametrize("text", ["false", "False", "0"])
def test_boolean_argument_takes_effect(text):
    env = create_experiment("env.id=FrozenLake-v1", f"env.kwargs.is_slippery={text}").env
    assert len(env.unwrapped.P[0][1]) == 1


@pytest.mark.parametrize("key", ["options", "options.wind"])
def test_false_string_for_an_argument_of_unknown_type_raises(key):
    with pytest.raises(ConfigError, match=f"env.kwargs.{key} is the string 'Off'.*Write false"):
        create_experiment("env.id=Options-v0", f"env.kwargs.{key}=Off")


@pytest.mark.parametrize("id", ["Options-v0", "Factory-v0"])
def test_string_argument_stays_a_string(id):
    env = create_experiment(f"env.id={id}", "env.kwargs.label=no", "env.kwargs.mode=off").env.unwrapped
    assert (env.label, env.mode) == ("no", "off")


def test_unknown_id_shows_the_module_syntax():
    with pytest.raises(ConfigError, match=r"module:id, as in env\.id=my_module:highway-v9"):
        create_experiment("env.id=highway-v9")


def test_known_id_names_its_missing_package(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"ale_py:ALE/Pong-v9 .* pip install ale-py"):
        create_experiment("env.id=ALE/Pong-v9")


def test_known_id_imports_its_module(tmp_path, monkeypatch):
    source = "import gymnasium as gym\ngym.register('ALE/Lake-v5', gym.spec('FrozenLake-v1').entry_point)"
    (tmp_path / "ale_py.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "ale_py", None)  # so that the real entry, or its absence, is restored
    del sys.modules["ale_py"]
    assert create_experiment("env.id=ALE/Lake-v5").spaces.observation == spaces.Discrete(16)
    del gym.registry["ALE/Lake-v5"]


def test_text_field_names_the_override_that_removes_it():
    with pytest.raises(ConfigError, match=r"'mission'.*FilterObservation.*env\.filter_keys=direction$"):
        create_experiment("env.id=Mission-v0")


@pytest.mark.parametrize("keys", ["direction", "[direction]", '["direction"]'])
def test_filter_keys(tmp_path, keys):
    overrides = "env.id=Mission-v0", f"env.filter_keys={keys}", "engine=autograd", "steps=2"
    assert run_cli("train", *overrides, *LOGGING_OVERRIDES, "--out", tmp_path / "run").status == 0
    assert rl.load(tmp_path / "run").features.n_features == 4


@pytest.mark.parametrize(
    ("id", "message"), [("Mission-v0", r"some of \['direction', 'mission'\]"), ("Options-v0", "needs Dict")]
)
def test_invalid_filter_keys_raise(id, message):
    with pytest.raises(ConfigError, match=message):
        create_experiment(f"env.id={id}", "env.filter_keys=image")


@pytest.mark.parametrize(
    ("module", "overrides"),
    [
        ("ale_py", "env.id=ALE/Pong-v5 env.kwargs.obs_type=ram"),
        ("minigrid", "env.id=MiniGrid-Empty-5x5-v0 env.filter_keys=image"),
    ],
)
def test_real_packages_run_without_a_module_prefix(tmp_path, module, overrides):
    pytest.importorskip(module)
    command = [sys.executable, "-m", "rl_torch", "train", *overrides.split(), "engine=autograd", "steps=3"]
    process = subprocess.run(
        [*command, *LOGGING_OVERRIDES, "--out", tmp_path / "run"], capture_output=True, text=True
    )
    assert process.returncode == 0 and "Finished after 3 steps" in process.stdout, process.stderr


def test_run_of_format_1_with_text_for_a_boolean_still_resumes(tmp_path):
    """It has is_slippery="no", so it was trained on the slippery lake."""
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "format_1_boolean_text", tmp_path / "run")
    assert (
        "is_slippery must be true or false"
        in run_cli("train", run / "config.toml", "--out", tmp_path / "new").err
    )
    assert run_cli("resume", run, "steps=80").status == 0 and read_checkpoint(run)["steps"] == 80
    assert run_cli("evaluate", run, "--episodes", 2).status == 0
