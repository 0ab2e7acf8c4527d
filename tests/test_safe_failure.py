"""After any failure, a run directory loads, records the cause, and can be resumed."""

import json
import os
import random
import resource
import signal
import sys
import time

import gymnasium as gym
import pytest
import torch
from run_support import (
    LOGGING_OVERRIDES,
    MINIMAL_LOGGING,
    FaultyEnv,
    assert_same_run,
    fork_process,
    read_checkpoint,
    read_curves,
    read_files,
    run_cli,
    wait_until,
)
from support import create_sgd, create_table_head

import rl_torch as rl
from rl_torch.storage import checkpoint

LAKE_OVERRIDES = ("env.id=FrozenLake-v1", "dtype=float64", "head.initial_weight=1", *LOGGING_OVERRIDES)
KILL_COUNT = 12


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def exit_with_cli_status(*arguments):
    outcome = run_cli(*arguments)
    print(outcome.err, file=sys.stderr)
    sys.exit(outcome.status)


def has_passed_step(directory, step):
    return (directory / "summary.json").exists() and read_summary(directory)["steps"] > step


@pytest.fixture
def run_directory(tmp_path):
    assert (
        run_cli("train", *LAKE_OVERRIDES, "engine=autograd", "steps=20", "--out", tmp_path / "run").status
        == 0
    )
    return tmp_path / "run"


def train_on_lake(directory, engine, stride, checkpoint_seconds, sleep_seconds=0):
    method = rl.TDLambda(
        head := create_table_head(16, 4, fill=1), create_sgd(head), gamma=0.9, lam=0.8, engine=engine
    )
    logging = rl.Logging(40, pictures=False, checkpoint_seconds=checkpoint_seconds)
    options = {"log_dir": directory, "logging": logging, "resume": True, "every": stride}
    env, policy = gym.make("FrozenLake-v1"), rl.EpsilonGreedy(0.3)
    rl.train(env, method, policy, steps=200 * stride, callback=lambda _: time.sleep(sleep_seconds), **options)


def exit_with_parent_thread_count():
    sys.exit(10 + len(os.listdir(f"/proc/{os.getppid()}/task")))  # an exception exits with 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_fork_server_has_one_thread():
    with fork_process(exit_with_parent_thread_count) as process:
        process.join()
    assert process.exitcode == 10 + 1


@pytest.mark.parametrize(("engine", "stride"), [("compiled", 2000), ("autograd", 2)])
def test_run_killed_at_random_times_equals_an_uninterrupted_run(tmp_path, engine, stride):
    """It checkpoints continuously, so that most kills interrupt a write."""
    steps, generator = 200 * stride, random.Random(0)
    train_on_lake(tmp_path / "uninterrupted", engine, stride, 60)
    directory, saved_steps = tmp_path / "killed", 0
    for kill_index in range(KILL_COUNT):
        (directory / ".lock").unlink(missing_ok=True)
        with fork_process(train_on_lake, directory, engine, stride, 0, 0.01) as process:
            wait_until((directory / ".lock").exists)
            if kill_index % 3:  # the others are killed while they load the checkpoint and truncate the logs
                wait_until(lambda step=saved_steps: has_passed_step(directory, step))
            time.sleep(generator.uniform(0, 0.05))
        assert process.exitcode == -signal.SIGKILL
        if saved_steps or (directory / "checkpoint.pt").exists():
            assert (
                rl.load(directory).weight.isfinite().all()
                and read_checkpoint(directory)["steps"] >= saved_steps
            )
            saved_steps = read_checkpoint(directory)["steps"]
    assert 0 < saved_steps < steps
    train_on_lake(directory, engine, stride, 60)
    assert_same_run(directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_a_run_within_a_second_with_a_checkpoint(tmp_path, engine, signal_number):
    settings, directory = (*LAKE_OVERRIDES, f"engine={engine}"), tmp_path / "run"
    run_cli("train", *settings, "steps=1", "--out", tmp_path / "warm")
    with fork_process(exit_with_cli_status, "train", *settings, "steps=1e12", "--out", directory) as process:
        wait_until(
            lambda: (
                (directory / "summary.json").exists() and (directory / "episodes.csv").stat().st_size > 100
            )
        )
        assert "Another process" in run_cli("resume", directory).err
        assert "Another process" in run_cli("train", *settings, "--out", directory).err
        os.kill(process.pid, signal_number)
        process.join(1)
        assert process.exitcode == 128 + signal_number
    assert read_summary(directory)["status"] == "interrupted"
    assert read_checkpoint(directory)["steps"] == read_summary(directory)["steps"] > 0
    assert (
        read_checkpoint(directory)["episodes"]
        == len((directory / "episodes.csv").read_text().splitlines()) - 1
    )


def resume_with_file_size_limit(directory, max_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    status, _, err = run_cli("resume", directory, "steps=1e5", "log.checkpoint_seconds=0")
    os._exit(0 if status == 2 and "too large" in err and "Traceback" not in err else 1)


@pytest.mark.parametrize("max_bytes", [500, 15_000, 40_000])
def test_full_disk_keeps_the_last_checkpoint(tmp_path, max_bytes):
    """A limit on a file's size truncates writes as a full disk does: the config, a checkpoint, the log."""
    for name in ("full", "uninterrupted"):
        run_cli("train", *LAKE_OVERRIDES, "steps=100", "--out", tmp_path / name)
    with fork_process(resume_with_file_size_limit, tmp_path / "full", max_bytes) as process:
        process.join()
    assert process.exitcode == 0 and 100 <= read_checkpoint(tmp_path / "full")["steps"] < 100_000
    assert not list((tmp_path / "full").glob(".*.tmp"))
    for name in ("full", "uninterrupted"):
        assert run_cli("resume", tmp_path / name, "steps=1e5").status == 0
    assert_same_run(tmp_path / "full", tmp_path / "uninterrupted")


def test_training_into_a_used_directory_fails_and_changes_nothing(run_directory):
    expected = read_files(run_directory)
    status, _, err = run_cli("train", *LAKE_OVERRIDES, "--out", run_directory)
    assert status == 2 and "rl-torch resume" in err and read_files(run_directory) == expected
    assert "is a file" in run_cli("train", *LAKE_OVERRIDES, "--out", run_directory / "config.toml").err


class SideEffectPickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"interaction")] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "is damaged": [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        flip_bit,
        lambda path: torch.save({"format": 1}, path),
    ],
    "newer rl_torch": [lambda path: torch.save({"format": checkpoint.FORMAT + 1}, path)],
    "not a checkpoint of rl_torch": [lambda path: torch.save(create_table_head(2).state_dict(), path)],
    "other than tensors": [
        lambda path: torch.save({"format": 1, "log": SideEffectPickle(path.parent / "ran")}, path)
    ],
    "no checkpoint.pt": [os.remove],
}


@pytest.mark.parametrize(
    ("message", "corrupt_file"), [(m, d) for m, functions in CORRUPTIONS.items() for d in functions]
)
def test_corrupt_checkpoint_raises_and_runs_no_code(run_directory, message, corrupt_file):
    corrupt_file(run_directory / "checkpoint.pt")
    expected = read_files(run_directory)
    with pytest.raises(rl.CheckpointError, match=message):
        rl.load(run_directory)
    status, _, err = run_cli("resume", run_directory, "steps=40")
    assert status == 2 and message in err
    assert not (run_directory / "ran").exists() and read_files(run_directory) == expected


def test_truncated_episode_log_is_detected(run_directory):
    (run_directory / "episodes.csv").write_text("episode,step,return,length,truncated\n")
    assert "was changed" in run_cli("resume", run_directory, "steps=40").err


def test_divergence_keeps_the_curves_and_the_last_finite_checkpoint(tmp_path, engine):
    settings = "optimizer.lr=3", "steps=1000", "log.points=200", "log.checkpoint_seconds=0"
    status, out, err = run_cli("train", *LAKE_OVERRIDES, f"engine={engine}", *settings, "--out", tmp_path)
    summary = read_summary(tmp_path)
    assert (status, summary["status"]) == (3, "diverged") and "Diverged after" in out
    assert f"At step {summary['steps']}:" in err and "step size" in err and "step size" in summary["error"]
    assert 0 < read_checkpoint(tmp_path)["steps"] < summary["steps"] < 1000
    assert rl.load(tmp_path).weight.isfinite().all() and len(read_curves(tmp_path)["losses/td_error"]) > 1


FAULTS = {
    "raises": "RuntimeError: the simulator crashed",
    "nan_obs": "not finite",
    "shape": r"shape (3,)",
    "nan_reward": "reward",
    "no_reward": "reward",
}
VECTOR_FAULTS = {"shape": "ValueError: Output array is the wrong shape"}  # SyncVectorEnv raises first


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("override", ["engine=autograd", "engine=compiled", "env.num_envs=1"])
def test_failing_env_has_status_env_error(tmp_path, fault, override):
    settings = "env.id=Faulty-v0", f"env.kwargs.fault={fault}", "dtype=float64", "method.bootstrap=max"
    status, _, err = run_cli("train", *settings, override, *LOGGING_OVERRIDES, "--out", tmp_path)
    assert (status, read_summary(tmp_path)["status"], read_summary(tmp_path)["episodes"]) == (
        4,
        "env_error",
        2,
    )
    is_batched = "num_envs" in override
    assert "At step 13:" in err and ((FAULTS | VECTOR_FAULTS) if is_batched else FAULTS)[fault] in err
    assert (
        len(read_curves(tmp_path)["charts/episodic_return"]) == 1
        and rl.load(tmp_path).weight.isfinite().all()
    )


def test_train_reraises_the_exception_of_the_env(tmp_path):
    method = rl.TDLambda(head := rl.LinearValue(2), create_sgd(head), gamma=1, lam=0, engine="autograd")
    with pytest.raises(RuntimeError, match="simulator crashed"):
        rl.train(FaultyEnv("raises"), method, steps=99, log_dir=tmp_path, logging=MINIMAL_LOGGING)
    assert read_summary(tmp_path)["status"] == "env_error"


@pytest.mark.parametrize(("kind", "note"), [("td_lambda", "no returns"), ("gradient_mc", "never updated")])
def test_run_without_a_finished_episode_has_a_note(tmp_path, kind, note):
    always_up = "policy.kind=fixed", "policy.table=[1,0,0,0]"
    settings = "env.id=CliffWalking-v1", f"method={kind}", "engine=autograd", "steps=100"
    status, out, _ = run_cli("train", *settings, *always_up, *LOGGING_OVERRIDES, "--out", tmp_path)
    assert status == 0 and "after 100 steps and 0 episodes" in out
    assert note in out and note in read_summary(tmp_path)["notes"][0]
