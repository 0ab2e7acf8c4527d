"""Extending a sweep: edited code, sweeps of format 1, and a TensorBoard that is open meanwhile."""

import importlib.util
import json
import os
import runpy
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from pytest import approx
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import rl_torch as rl
from rl_torch.experiments.config.parsing import read_config
from rl_torch.experiments.run_directories import read_scalars, read_summary
from rl_torch.experiments.sweeps import cluster, mean_curves, parallel
from rl_torch.storage.tensorboard import EventFile

# Made by the first release: two seeds of gradient Monte Carlo on CliffWalking with ε = 1, for 3,000 steps.
# Seed 0 ends one episode, at step 1,359. Seed 1 ends none, and is interrupted at step 2,500.
FORMAT_1 = Path(__file__).parent / "sweep_fixtures" / "format_1.zip"
QUICK = {"steps": 20, "engine": "autograd", "log": {"points": 2}}
LAKE = """
from gymnasium.envs.toy_text import FrozenLakeEnv
from .rewards import STEP_COST

class Lake(FrozenLakeEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - STEP_COST, *rest
"""
FILES = {
    "own_tasks/__init__.py": "import gymnasium\ngymnasium.register('OwnTask-v0', 'own_tasks.lake:Lake')\n",
    "own_tasks/lake.py": LAKE,
    "own_tasks/rewards.py": "STEP_COST = 1\n",
    "own_tasks/plots.py": "",
    "own_head.py": "import rl_torch as rl\nclass Head(rl.LinearValue): ...\n",
    "own_method.py": "import rl_torch as rl\nclass Method(rl.TDLambda): ...\n",
}
SCRIPT = """
import gymnasium as gym, rl_torch as rl
from gymnasium.envs.toy_text import FrozenLakeEnv
STEP_COST = {cost}
class Lake(FrozenLakeEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - STEP_COST, *rest
gym.register("OwnTask-v0", Lake, max_episode_steps={limit})
values = {values}
rl.sweep({config}, seeds=1, over={{"method.lam": values}}, jobs=1, out="s")
"""


def unload_project():
    gym.registry.pop("OwnTask-v0", None)
    for name in [name for name in sys.modules if name.startswith(("own_tasks", "own_head", "own_method"))]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rl_torch.experiments.reports.plots.save_plots", lambda *_: {})
    Path("own_tasks").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield
    unload_project()


def run_sweep(values, **options):
    config = {"env": "own_tasks:OwnTask-v0", "head": "own_head:Head", "method": "own_method:Method"}
    return rl.sweep(config | QUICK, seeds=1, over={"method.lam": values}, **{"jobs": 1, "out": "s"} | options)


def append_line(name, line="STEP_COST = 25"):
    Path(name).write_text(f"{FILES[name]}{line}\n")
    unload_project()


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"own_tasks/plots.py"}))
def test_edited_module_raises_with_its_name(name):
    run_sweep([0])
    stored = Path("s/sweep.json").read_text()
    append_line(name)
    with pytest.raises(FileExistsError, match="has changed since the sweep") as error:
        run_sweep([0, 0.5])
    assert str(Path(name)) in str(error.value)
    assert Path("s/sweep.json").read_text() == stored and not Path("s/method.lam=0.5").exists()


def test_unused_files_and_line_endings_may_change():
    run_sweep([0])
    append_line("own_tasks/plots.py")
    Path("own_tasks/lake.py").write_text(LAKE, newline="\r\n")
    assert run_sweep([0, 0.5]).finished == 2


def test_code_whose_runs_all_failed_may_be_fixed():
    append_line("own_tasks/rewards.py", "STEP_COST = None")
    assert run_sweep([0]).failed == 1
    append_line("own_tasks/rewards.py")
    assert run_sweep([0]).finished == 1


def test_sweeps_of_an_edited_environment_are_ranked_separately():
    run_sweep([0])
    append_line("own_tasks/rewards.py")
    run_sweep([0], out="edited")
    assert [row["rank"] for row in rl.report("s", "edited").ranking] == [1, 1]


def test_workers_that_imported_an_edited_module_are_replaced():
    """Workers outlive a sweep."""

    def get_worker_ids():
        return set(parallel.run_tasks(lambda _: os.getpid(), range(4), jobs=2))

    run_sweep([0])
    previous_ids = get_worker_ids()
    append_line("own_tasks/rewards.py")
    run_sweep([0], out="edited")
    assert previous_ids.isdisjoint(get_worker_ids())


def test_script_may_add_values_but_not_change_its_environment():
    def run_script(values, cost=1, limit=50):
        settings = {"config": QUICK | {"env": "OwnTask-v0"}, "values": values, "cost": cost, "limit": limit}
        Path("script.py").write_text(SCRIPT.format(**settings))
        unload_project()
        runpy.run_path("script.py", run_name="__main__")

    run_script([0])
    run_script([0, 0.5])
    assert read_summary(Path("s/method.lam=0.5/seed_0"))["status"] == "finished"
    with pytest.raises(FileExistsError, match=r"Lake in script\.py has changed"):
        run_script([0, 0.5, 1], cost=2)
    with pytest.raises(FileExistsError, match="registration of OwnTask-v0 has changed"):
        run_script([0, 0.5, 1], limit=60)


@pytest.mark.filterwarnings("ignore::rl_torch.core.errors.RunWarning")
def test_format_1_sweep_reports_resumes_and_extends_with_its_own_defaults():
    shutil.unpack_archive(FORMAT_1, "s")
    [row] = rl.report("s").ranking
    assert (row["runs"], row["stuck"], row["unfinished"]) == (1, 1, 1)

    config = json.loads(Path("s/sweep.json").read_text())["config"]
    result = rl.sweep(config, seeds=2, over={"method.gamma": [0.99, 0.9]}, jobs=1, out="s")
    assert (result.finished, result.skipped) == (4, 1)
    assert result.stuck == 3  # the summary of the trial that was skipped has no such field
    assert json.loads(Path("s/sweep.json").read_text())["format"] == 2
    for run in Path("s").glob("method*/seed_*"):
        stored = read_config(run / "config.toml")
        assert (stored["optimizer"]["lr"], stored["env"].get("max_episode_steps", -1)) == (0.1, -1)
        assert read_summary(run)["steps"] == 3000
    assert [(row["rank"], row["runs"]) for row in rl.report("s").ranking] == [(1, 2), (2, 2)]


def test_format_1_sweep_warns_once_that_its_code_is_unverified():
    run_sweep([0])
    content = json.loads(Path("s/sweep.json").read_text())
    format_1 = {key: content[key] for key in ("first_seed", "seeds", "config", "settings")}
    Path("s/sweep.json").write_text(json.dumps(format_1))
    with pytest.warns(UserWarning, match=r"own_head\.py.*cannot be detected"):
        run_sweep([0])
    assert json.loads(Path("s/sweep.json").read_text()) == content


def test_newer_format_raises():
    Path("s").mkdir()
    Path("s/sweep.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="format 3, from a newer rl_torch"):
        rl.report("s")


def test_open_tensorboard_shows_the_means_of_the_extended_sweep():
    """This accumulator is the reader behind --load_fast=false."""
    accumulator, tag = EventAccumulator("s/_means/base"), "charts/reward_per_step"
    for seeds in (1, 2, 3):
        rl.sweep(QUICK | {"env": "CliffWalking-v1"}, seeds=seeds, jobs=1, out="s")
        accumulator.Reload()
        curves = [list(read_scalars(run)[tag].values()) for run in Path("s/base").iterdir()]
        actual = {
            name: [make_ndarray(point.tensor_proto).item() for point in accumulator.Tensors(name)]
            for name in (tag, "sweep/finished")
        }
        assert actual == {tag: approx(np.mean(curves, 0)), "sweep/finished": [seeds]}


def test_mean_curve_ends_with_the_shortest_run():
    curves = [{10: 1, 20: 1, 30: 1, 40: 1}, {10: 4, 20: 4, 30: 4, 40: 4}, {10: -8, 30: -11}]
    for index, curve in enumerate(curves):
        (run := Path(str(index))).mkdir()
        events = EventFile(run)
        for step, value in curve.items():
            events.write_scalars(step, {"return": value})
        events.close()
    points = mean_curves.compute_mean_points([Path(str(index)) for index in range(3)])
    assert {step: point["return"] for step, point in points.items()} == {10: -1, 20: -2, 30: -2}


@pytest.mark.parametrize(
    ("version", "message"), [((3, 14), r"pip install"), ((3, 15), r"Ray has no build for Python 3\.15")]
)
@pytest.mark.parametrize("spec", [None, ModuleSpec("ray", None)], ids=["absent", "directory"])
def test_missing_ray_is_explained(version, message, spec, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):
        patch.setattr(importlib.util, "find_spec", lambda name: spec)
        patch.setattr(sys, "version_info", version)
        with cluster.connect_to_cluster("local", [], jobs=1):
            pass
