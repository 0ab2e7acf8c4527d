"""Runs stored in every format load and resume. A new format adds fixtures, and leaves the existing ones."""

import shutil

import gymnasium as gym
import pytest
import torch
from resume_harness import get_resume_notes
from run_support import ROOT, read_checkpoint, read_files, run_cli
from stored_runs import FINAL_STEPS, STORED_STEPS, normalize_env, train_stored_run

import rl_torch as rl
from rl_torch.storage import checkpoint

FIXTURES = ROOT / "tests/fixtures"
PYTHON_RUNS = [path.relative_to(FIXTURES).as_posix() for path in sorted(FIXTURES.glob("format_*_python/*"))]


def assert_same_results(actual, expected):
    """The fixtures' weights may have been rounded by another machine."""
    assert (actual / "episodes.csv").read_text() == (expected / "episodes.csv").read_text()
    torch.testing.assert_close(rl.load(actual).weight, rl.load(expected).weight, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT + 1))
def test_run_from_a_config_loads_and_resumes(tmp_path, version):
    """The fixture is the output of `rl-torch train config.toml`."""
    stored = shutil.copytree(FIXTURES / f"format_{version}", tmp_path / "stored")
    assert (read_checkpoint(stored)["format"], read_checkpoint(stored)["steps"]) == (version, 100)
    assert torch.equal(rl.load(stored).weight, read_checkpoint(stored)["method"]["head"]["weight"])
    assert run_cli("evaluate", stored, "--episodes", 2).status == 0
    assert (
        run_cli("resume", stored, "steps=200").status == 0
        and read_checkpoint(stored)["format"] == checkpoint.FORMAT
    )
    run_cli("train", stored / "config.toml", "--out", tmp_path / "uninterrupted")
    assert_same_results(stored, tmp_path / "uninterrupted")


@pytest.mark.filterwarnings("ignore:The run resumed")
@pytest.mark.parametrize("fixture", PYTHON_RUNS)
def test_run_from_python_resumes_twice(tmp_path, fixture):
    stored, name = shutil.copytree(FIXTURES / fixture, tmp_path / "stored"), fixture.partition("/")[2]
    assert read_checkpoint(stored)["steps"] == STORED_STEPS
    for steps in (STORED_STEPS + 10, FINAL_STEPS):
        train_stored_run(name, stored, steps)
    train_stored_run(name, tmp_path / "uninterrupted", FINAL_STEPS)
    assert_same_results(stored, tmp_path / "uninterrupted")
    if fixture.startswith("format_1"):  # which has no library versions to be reported
        is_unverified = name == "user_wrapper"
        assert ["Doubled may keep" in note for note in get_resume_notes(stored)] == [True] * is_unverified


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "optimizer.lr was 0.01"),
        ({"gamma": 0.5}, "method.gamma was 0.9"),
        ({"epsilon": 0.1}, "policy.epsilon was 0.5"),
        ({"seed": 1}, "seed was 0"),
        ({"order": 2}, "head.features.exponents was"),
    ],
)
def test_format_1_raises_for_changed_settings(tmp_path, change, message):
    stored = shutil.copytree(FIXTURES / "format_1_python/compiled_env", tmp_path / "stored")
    expected_files = read_files(stored)
    with pytest.raises(rl.CheckpointError, match=message):
        train_stored_run("compiled_env", stored, FINAL_STEPS, **change)
    assert read_files(stored) == expected_files


def test_format_1_accepts_a_setting_that_a_callback_may_have_changed(tmp_path):
    stored = shutil.copytree(FIXTURES / "format_1_python/compiled_env", tmp_path / "stored")
    train_stored_run("compiled_env", stored, FINAL_STEPS, lr=0.5, callback=lambda result: None)
    assert read_checkpoint(stored)["method"]["optimizer"]["param_groups"][0]["lr"] == 0.01


def test_format_1_restores_normalization_statistics(tmp_path):
    train_stored_run("episode_replay", tmp_path, STORED_STEPS)
    stored, expected = (
        rl.evaluate(normalize_env(gym.make("CartPole-v1")), rl.load(directory), episodes=3).returns
        for directory in (FIXTURES / "format_1_python/episode_replay", tmp_path)
    )
    assert stored == pytest.approx(expected)
