import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text import FrozenLakeEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import rl_torch as rl
from rl_torch.cli import main
from rl_torch.experiments.config.parsing import read_config
from rl_torch.experiments.experiment import Experiment
from rl_torch.experiments.run_directories import read_scalars, read_summary, sanitize_filename
from rl_torch.experiments.sweeps import manifest
from rl_torch.experiments.sweeps.grid import build_grid, parse_axes

LAKE = {"env": "FrozenLake-v1", "steps": 2000}
SMALL = ["env.id=FrozenLake-v1", "steps=2000", "--jobs", "1"]


def assert_same_run(actual, expected):
    assert (actual / "episodes.csv").read_text() == (expected / "episodes.csv").read_text()
    assert torch.equal(rl.load(actual).weight, rl.load(expected).weight)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def register_env():
    yield lambda factory: gym.register("Own-v0", factory, max_episode_steps=100)
    gym.registry.pop("Own-v0", None)


def test_table_crosses_listed_settings_with_the_grid():
    table = """
        seed = 7
        [sweep]
        seeds = 3
        over.method.lambda = [0, 0.9]
        [[sweep.settings]]
        name = "adam"
        optimizer.kind = "adam"
        over."optimizer.lr" = [0.01, 0.1]
        [[sweep.settings]]
        head.hidden = [8, 8]
    """
    grid = build_grid(tomllib.loads(table))
    assert grid.seeds == range(7, 10)
    assert [setting.changes for setting in grid.settings] == [
        *(
            {"optimizer.kind": "adam", "optimizer.lr": lr, "method.lam": lam}
            for lr in (0.01, 0.1)
            for lam in (0, 0.9)
        ),
        *({"head.hidden": [8, 8], "method.lam": lam} for lam in (0, 0.9)),
    ]
    replaced = build_grid(tomllib.loads(table), seeds=2, first_seed=100, over={"method.lam": np.array([0.5])})
    assert replaced.seeds == range(100, 102)
    assert {setting.changes["method.lam"] for setting in replaced.settings} == {0.5}


def test_commas_in_brackets_and_quotes_belong_to_their_values():
    assert parse_axes(["head.hidden=[8,8],[16]", "a=1e-3,sgd,'x,y',true"]) == {
        "head.hidden": [[8, 8], [16]],
        "a": [0.001, "sgd", "x,y", True],
    }


def test_sanitized_filenames_are_distinct_and_safe():
    texts = ["k=a/b", "k=a_b", "k=a:b", "..", "../k", "k=" + "x" * 300, "k=" + "x" * 301]
    names = [sanitize_filename(text) for text in texts]
    assert len(set(names)) == len(texts)
    assert all(Path(name).name == name and not name.startswith(".") and len(name) < 255 for name in names)
    assert sanitize_filename("aux.1").startswith("_aux")  # Windows keeps that name for a device


def test_example_config_is_30_seeds_of_5_step_sizes():
    grid = build_grid(read_config(Path(__file__).parents[1] / "configs/mountain_car_sweep.toml"))
    assert len(grid.seeds) == 30
    assert (
        len({Experiment(grid.get_config(setting)).config["optimizer"]["lr"] for setting in grid.settings})
        == 5
    )


def test_trial_in_a_worker_equals_a_single_run():
    settings = ["env.id=FrozenLake-v1", "steps=2000", "optimizer.lr=0.02", "seed=6", "log.pictures=false"]
    main(["train", *settings, "--out", "alone"])  # first, so that the workers find its kernels compiled
    result = rl.sweep(LAKE, seeds=2, first_seed=5, over={"optimizer.lr": [0.01, 0.02]}, jobs=2)
    assert (result.finished, result.folder.parent) == (4, Path("runs"))
    assert_same_run(result.folder / "optimizer.lr=0.02/seed_6", Path("alone"))
    assert rl.load("alone").weight.any()


def test_script_classes_and_environments_are_sent_to_workers(register_env, monkeypatch):
    class Table(rl.LinearValue):
        pass

    monkeypatch.setattr(sys.modules["__main__"], "Table", Table, raising=False)
    register_env(lambda: FrozenLakeEnv(is_slippery=False))
    config = {"env": "Own-v0", "head": "__main__:Table", "steps": 50, "engine": "autograd"}
    assert rl.sweep(config, seeds=2, jobs=2).finished == 2


def test_diverged_and_failed_trials_do_not_stop_the_sweep(register_env, capsys):
    failing_seeds = {1}

    class FailingEnv(FrozenLakeEnv):
        def step(self, action):
            if self.np_random_seed in failing_seeds:
                raise RuntimeError("the ice broke")
            observation, _, *rest = super().step(action)
            return observation, 1.0, *rest

    register_env(FailingEnv)
    command = ["sweep", "env.id=Own-v0", "steps=300", "engine=autograd", "--jobs", "1", "--seeds", "3"]
    command += ["--over", "optimizer.lr=0.1,50", "--out", "s"]
    with pytest.raises(SystemExit, match="1"):
        main(command)
    output = capsys.readouterr()
    assert "2 finished, 2 diverged and 2 failed" in output.out
    assert "the ice broke" in output.err
    assert read_summary(Path("s/optimizer.lr=50/seed_0"))["status"] == "diverged"
    assert "the ice broke" in read_summary(Path("s/optimizer.lr=0.1/seed_1"))["error"]

    failing_seeds.clear()
    main(command)
    assert "3 finished, 3 diverged and 0 failed" in capsys.readouterr().out


def test_rerun_skips_complete_trials_resumes_others_and_extends_the_grid():
    rl.sweep(LAKE, seeds=2, over={"optimizer.lr": [0.1]}, jobs=1, out="s")
    complete, interrupted = Path("s/optimizer.lr=0.1/seed_0"), Path("s/optimizer.lr=0.1/seed_1")
    uninterrupted = interrupted.rename("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        experiment = Experiment(read_config(uninterrupted / "config.toml"))
        experiment.run_training(
            interrupted,
            progress_callback=lambda result: result.steps >= 1000 and signal.raise_signal(signal.SIGINT),
        )
    before, [first_events] = read_files(complete), interrupted.glob("events.*")

    result = rl.sweep(LAKE, seeds=3, over={"optimizer.lr": [0.2, 0.1]}, jobs=1, out="s")
    assert (result.finished, result.skipped) == (6, 1)
    assert read_files(complete) == before
    assert first_events.exists()  # a fresh start would have removed it
    assert_same_run(interrupted, uninterrupted)


def test_corrupt_trial_does_not_affect_the_others():
    rl.sweep(LAKE, seeds=2, jobs=1, out="s")
    Path("s/base/seed_0/summary.json").write_text("{")
    Path("s/base/seed_0/checkpoint.pt").write_text("x")
    result = rl.sweep(LAKE, seeds=2, jobs=1, out="s")
    assert (result.finished, result.failed) == (1, 1)
    assert "damaged" in read_summary(Path("s/base/seed_0"))["error"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_sigint_terminates_the_workers_and_a_rerun_finishes(capsys):
    command = ["sweep", "env.id=FrozenLake-v1", "steps=50000", "--seeds", "30", "--out", "s"]
    script = (
        "import signal, sys; from rl_torch.cli import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: main(sys.argv[1:])\n"
        "finally: print('torch imported:', 'torch' in sys.modules)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script, *command, "--jobs", "2"], start_new_session=True, **pipes
    ) as process:
        try:
            while process.poll() is None and not Path("s/base/seed_3/episodes.csv").exists():
                time.sleep(0.005)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            output, _ = process.communicate(timeout=120)  # a worker that lived on would hold the pipe open
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 130
    assert "run the same command with --out s" in output
    assert "torch imported: False" in output
    assert "Traceback" not in output
    main([*command, "--jobs", "1"])
    assert "30 finished, 0 diverged and 0 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "how many seeds"),
        ("--seeds 0", "seeds must be"),
        ("--seeds 2 --first-seed -1", "first_seed must be"),
        ("--seeds 2 --over method.lam=0.5,1.5", "With method.lam=1.5"),
        ("--seeds 2 --over optimizer.rl=0.1,0.2", "Unknown key optimizer.rl"),
        ("--seeds 2 --over lr=0.1,0.2", "Did you mean optimizer.lr"),
        ("--seeds 2 --over optimizer.lr=0.1,", "KEY=V1,V2"),
        ("--seeds 2 --over optimizer.lr=0.1,0.10", "listed twice"),
        ("--seeds 2 --over method.lam=0 --over method.lam=1", "method.lam twice"),
        ("--seeds 2 --over seed=1,2", "seed cannot be swept"),
        ("method.lam=0 --seeds 2 --over method.lam=0.5,0.9", "no effect"),
        ("sweep.seedz=2", "Did you mean sweep.seeds"),
        ("sweep.over.method.lam=0.5 --seeds 2", "list of values"),
        ("--seeds 2 --ray nowhere", "Ray"),
    ],
)
def test_usage_error_writes_nothing(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", *SMALL, *arguments.split()])
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_too_many_trials_raise_before_enumeration():
    with pytest.raises(ValueError, match=r"Too many trials.*the limit is 100,000"):
        rl.sweep(LAKE, seeds=30, over={"steps": range(1, 10**12), "method.n": range(1, 10**12)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": LAKE | {"steps": 4000}}, "its steps is 2000"),
        ({"over": {"method.lam": [0.9]}}, "method.lam=0.5"),
        ({"first_seed": 1}, "seeds 0 to 1"),
        ({"out": "s/method.lam=0.5"}, "holds no sweep"),
    ],
)
def test_directory_with_other_content_is_not_modified(change, message):
    arguments = {"config": LAKE, "seeds": 2, "over": {"method.lam": [0.5]}, "jobs": 1, "out": "s"}
    rl.sweep(**arguments)
    before = read_files(Path("s"))
    with pytest.raises(FileExistsError, match=message):
        rl.sweep(**arguments | change)
    assert read_files(Path("s")) == before


def test_two_sweeps_cannot_share_a_directory():
    Path("s").mkdir()
    with (
        filelock.FileLock(Path("s", manifest.LOCK_FILENAME)),
        pytest.raises(FileExistsError, match="Another process"),
    ):
        rl.sweep(LAKE, seeds=1, jobs=1, out="s")


def test_logging_is_reduced_unless_configured():
    car = {"env": "MountainCar-v0", "steps": 10, "engine": "autograd"}
    rl.sweep(car | {"log": {"points": 5}}, seeds=1, jobs=1, out="s")
    log = read_config("s/base/seed_0/config.toml")["log"]
    assert (log["points"], log["pictures"], log["value_error"]) == (5, False, False)


def test_tensorboard_reads_a_mean_curve_and_a_row_of_hparams():
    for seeds in (2, 3):  # the rerun must replace the means, not add to them
        rl.sweep(LAKE, seeds=seeds, over={"optimizer.lr": [0.1, 0.2]}, jobs=1, out="s")
    trials = sorted(Path("s/optimizer.lr=0.2").iterdir())
    accumulator = EventAccumulator("s/_means/optimizer.lr=0.2").Reload()
    curves = [list(read_scalars(trial)["charts/episodic_length"].values()) for trial in trials]
    assert [point.value for point in accumulator.Scalars("charts/episodic_length")] == pytest.approx(
        np.mean(curves, 0)
    )
    finals = [json.loads((trial / "summary.json").read_text())["final_return"] for trial in trials]
    assert [point.value for point in accumulator.Scalars("sweep/final_return")] == pytest.approx(
        [np.mean(finals)]
    )
    start = accumulator.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(start).hparams["optimizer.lr"].number_value == 0.2
    declared = EventAccumulator("s/_means").Reload().PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
    [column] = metadata.parse_experiment_plugin_data(declared).hparam_infos  # with none, it shows no table
    assert (column.name, list(column.domain_discrete)) == ("optimizer.lr", [0.1, 0.2])


def test_training_does_not_import_what_only_sweeps_need():
    heavy_modules = {"matplotlib", "scipy", "joblib", "ray"}
    script = f"import sys, rl_torch as rl; rl.train; print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
