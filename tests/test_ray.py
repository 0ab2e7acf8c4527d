"""Sweeps on a real Ray, whose nodes all listen on loopback."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import rl_torch as rl
from rl_torch.core.compat import ray as ray_compat
from rl_torch.experiments.sweeps import cluster, user_modules

ray = pytest.importorskip("ray")

CUSTOM_ENV = '''
import os, signal, time
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.toy_text import FrozenLakeEnv

from lake_parts.rewards import STEP_COST


class Lake(FrozenLakeEnv):
    """Records which node runs it, and kills its worker on the first reset with seed 2."""

    def __init__(self, marker_directory):
        super().__init__()
        self.marker_directory = marker_directory

    def reset(self, *, seed=None, options=None):
        if seed is not None and "RAY_JOB_ID" in os.environ:
            import ray

            marker_directory = Path(self.marker_directory)
            (marker_directory / f"node_{ray.get_runtime_context().get_node_id()}").write_text(__file__)
            deadline = time.monotonic() + 60  # so that one node cannot finish before the other has begun
            while len(list(marker_directory.glob("node_*"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            if seed == 2 and not (marker_directory / "killed").exists():
                (marker_directory / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - STEP_COST, *rest


gym.register("OwnLake-v0", Lake, max_episode_steps=50)
'''


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    """A directory with the user's modules, and files that must not be sent."""
    (tmp_path / "project/lake_parts").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    Path("own_lake.py").write_text(CUSTOM_ENV)
    Path("lake_parts/rewards.py").write_text("STEP_COST = 0.25")
    Path("lake_parts/notes.txt").write_text("private")
    Path("unrelated.py").write_text("")
    return Path.cwd()


@pytest.fixture
def cluster_address(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    with ray_compat.restrict_to_loopback(), ray_compat.keep_sigterm_handler():
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)  # the nodes must not start beside the user's modules
            nodes = Cluster()
            for _ in range(2):
                nodes.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20)
        try:
            yield nodes.address
        finally:
            nodes.shutdown()


def test_only_the_modules_that_a_config_needs_are_sent(project_directory, tmp_path):
    config = {"env": {"id": "own_lake:OwnLake-v0"}, "head": {"kind": "torch.nn:Linear"}}
    user_modules.copy_modules([config], sent := tmp_path / "sent")
    files = {path.relative_to(sent).as_posix() for path in sent.rglob("*.*")}
    assert files == {"own_lake.py", "lake_parts/rewards.py"}


def test_two_nodes_match_local_results_after_a_worker_crash(cluster_address, project_directory, tmp_path):
    env = {"id": "own_lake:OwnLake-v0", "kwargs": {"marker_directory": str(tmp_path)}}
    arguments = {"config": {"env": env, "steps": 200, "engine": "autograd"}, "seeds": 5}
    rl.sweep(**arguments, jobs=1, out="local")
    rl.sweep(**arguments | {"seeds": 1}, jobs=1, out="remote")
    Path("remote/base/seed_0/summary.json").unlink()  # so its checkpoint is sent to a worker
    [first_events] = Path("remote/base/seed_0").glob("events.*")

    assert cluster_address.startswith("127.0.0.1:")
    assert rl.sweep(**arguments, ray=cluster_address, out="remote").finished == 5
    assert (tmp_path / "killed").exists()
    sources = [Path(note.read_text()) for note in tmp_path.glob("node_*")]
    assert [source.is_relative_to(project_directory) for source in sources] == [False, False]
    assert first_events.exists()
    for seed in range(5):
        local, remote = (Path(directory, f"base/seed_{seed}") for directory in ("local", "remote"))
        assert (local / "episodes.csv").read_text() == (remote / "episodes.csv").read_text()
        assert torch.equal(rl.load(local).weight, rl.load(remote).weight)


def test_local_ray_stays_on_loopback_and_handles_a_task_that_always_crashes(project_directory, monkeypatch):
    def compute_square(n):
        import os

        return os._exit(1) if n == 1 else n * n

    monkeypatch.setattr(cluster, "MAX_RETRIES", 1)
    handler = signal.getsignal(signal.SIGTERM)
    with cluster.connect_to_cluster("local", [], jobs=1):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert list(cluster.run_tasks(compute_square, range(4), jobs=1, on_crash=lambda _: "lost")) == [
            0,
            "lost",
            4,
            9,
        ]
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) is handler


def test_unreachable_address_raises(project_directory):
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No Ray cluster answers"):
            rl.sweep(
                {"env": "FrozenLake-v1"}, seeds=1, ray=f"127.0.0.1:{unreachable.getsockname()[1]}", out="s"
            )
    assert not Path("s").exists()


def test_out_of_memory_kills_count_as_retries(project_directory, monkeypatch):
    """With this threshold the node is always short of memory. Ray by itself would retry for ever."""
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    monkeypatch.setenv("RAY_task_oom_retry_delay_base_ms", "0")
    monkeypatch.setattr(cluster, "MAX_RETRIES", 1)
    with cluster.connect_to_cluster("local", [], jobs=1):
        assert list(cluster.run_tasks(time.sleep, [30], jobs=1, on_crash=lambda _: "lost")) == ["lost"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sweep_under_uv_run_exits_with_143_on_sigterm(project_directory):
    """Ray detects `uv run` from the command lines of the parent processes, and then checks the project."""
    script = (
        "import sys, ray._private.runtime_env.uv_runtime_env_hook as hook; from rl_torch.cli import main\n"
        "hook._get_uv_run_cmdline = lambda: ['uv', 'run', 'rl-torch']\n"
        "main(sys.argv[1:])"
    )
    Path("pyproject.toml").write_text('[project]\nname = "own"\nversion = "1"\n')
    command = "sweep env.id=FrozenLake-v1 steps=1e9 engine=autograd --seeds 1 --jobs 1 --ray local --out s"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, *command.split()], **pipes) as process:
        try:
            while process.poll() is None and not Path("s/sweep.json").exists():
                time.sleep(0.05)
        finally:
            process.terminate()
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 143, output
    assert "run the same command with --out s" in output
    assert "SIGTERM received" not in output  # Ray's stack trace
