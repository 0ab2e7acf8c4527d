"""Configs and overrides in their accepted syntaxes."""

import subprocess
import sys
import tomllib

import config_reference
import pytest
from run_support import LOGGING_OVERRIDES, ROOT, assert_same_run, read_checkpoint, run_cli

import rl_torch as rl
from rl_torch.backends import cpu
from rl_torch.experiments.config import kinds
from rl_torch.experiments.config.parsing import parse_arguments, read_config
from rl_torch.experiments.experiment import Experiment

BASE_CONFIG = """steps = 1000000
[env]
id = "FrozenLake-v1"
[method]
kind = "td_lambda"
gamma = 1.0
lam = 0.5
trace = "replacing"
[optimizer]
kind = "sgd"
lr = 0.25
"""


def resolve_config(*arguments):
    return Experiment(parse_arguments(map(str, arguments))).text


@pytest.fixture
def config_path(tmp_path):
    (path := tmp_path / "mes expériences" / "run 1.toml").parent.mkdir()
    path.write_text(BASE_CONFIG)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("steps", "\ufeffsteps"),
        ("\n", "\r\n"),
        ("\n", "  # café\n\n\t"),
        ("1000000", "1e6"),
        ("1000000", '"1000000"'),
        ("1.0", "1"),
        ("lam =", "lambda ="),
        ("lam =", '"λ" ='),
        ("[method]", "[Method]"),
        ("gamma", "Gamma"),
        ('"sgd"', '"SGD"'),
        ("sgd", "ｓｇｄ"),
        ("td_lambda", "td-lambda"),
        ("td_lambda", "TD(λ)"),
        ("td_lambda", "TDLambda"),
        ("replacing", "Replacing"),
        ("FrozenLake-v1", " FrozenLake-v1 "),
    ],
)
def test_equivalent_syntax_gives_the_same_config(config_path, old, new):
    expected = resolve_config(config_path)
    config_path.write_bytes(BASE_CONFIG.replace(old, new).encode())
    assert resolve_config(config_path) == expected


def test_overrides_need_no_quotes_and_take_precedence(config_path):
    overrides = (
        "steps=1e6 env=FrozenLake-v1 method=TD-lambda method.gamma=1 method.lambda=.5 method.trace=replacing"
    )
    assert resolve_config(*overrides.split(), "optimizer.lr=.25") == resolve_config(config_path)
    changes = "env.kwargs.is_slippery=False", "env.kwargs.map_name=8x8", "method.kind=n_step", "method.n=3"
    actual = tomllib.loads(resolve_config(config_path, *changes))
    assert actual["env"]["kwargs"] == {"is_slippery": False, "map_name": "8x8"}
    assert actual["method"] == {"kind": "n_step", "gamma": 1.0, "n": 3, "bootstrap": "sarsa"}
    assert tomllib.loads(resolve_config("env=CartPole-v1", "head.hidden=8,4"))["head"]["hidden"] == [8, 4]


@pytest.fixture
def get_usage_error(tmp_path, monkeypatch):
    """Returns the message of a usage error, which must compile nothing and leave no directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpu.CpuBackend, "__init__", lambda *_: pytest.fail("compiled"))

    def get_error_message(*arguments):
        status, _, err = run_cli("train", *arguments)
        assert status == 2 and err.startswith("Error: ") and err.count("\n") == 1
        assert not list(tmp_path.glob("runs/*"))
        return err

    return get_error_message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.gama=1", "Did you mean method.gamma?"),
        ("step=1", "Did you mean steps?"),
        ("alpha=0.1", "optimizer.lr"),
        ("method.alpha=0.1", "optimizer.lr"),
        ("optimizer.steps=5", "above the first [table]"),
        ("env.is_slippery=false", "env.kwargs.is_slippery"),
        ("env.kwargs.slippery=false", "slippery"),
        ("env.id=FrozenLak-v1", "Did you mean FrozenLake-v1?"),
        ("env.id=RandomWalk19-v0", "rl_torch/RandomWalk19-v0"),
        ("optimizer.kind=adm", "Did you mean adam?"),
        ("method.kind=sarsa", 'SARSA is "td_lambda"'),
        ("method.gamma=1.5", "gamma must be between 0 and 1"),
        ("method.gamma=0,9", "method.gamma cannot be"),
        ("optimizer.lr=fast", "optimizer.lr cannot be 'fast'"),
        ("optimizer.lr=-1", "optimizer.lr must be at least 0"),
        ("optimizer.lr=nan", "cannot be nan"),
        ("steps=1.5", "steps cannot be 1.5"),
        ("steps=true", "steps cannot be true"),
        ("steps=0", "steps must be"),
        ("steps = 5", "KEY=VALUE"),
        ("engine=numba", "engine must be one of"),
        ("device=abacus", "cannot be used"),
        ("head.kind=no_such_module:Head", "cannot be imported"),
        ("env=CartPole-v1 features=tiles", "dimensions 1 and 3"),
        ("env=Pendulum-v1 policy=softmax", "discrete actions"),
        ("env=CartPole-v1 head=polynomial head.order=1000", "Too many terms"),
        ("env=Acrobot-v1 features=fourier features.order=1000", "Too many"),
        ("env=CartPole-v1 head.hidden=1e9", "at most 65,536"),
        ("env=CartPole-v1 head.hidden=50000,50000", "Too many weights"),
        ("env=MountainCar-v0 features.tiles=1e6", "Too many"),
        ("env=MountainCar-v0 features.tiles=100 method=lstd", "Too many"),
        ("env=MountainCar-v0 features.tiles=300 env.num_envs=100", "Too many weights × environments"),
        ("env.num_envs=1e6", "at most 4,096"),
    ],
)
def test_invalid_override_raises(get_usage_error, overrides, message):
    assert message in get_usage_error("env.id=FrozenLake-v1", *overrides.split())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"env:\n  id: CartPole-v1\n", "configs are TOML"),
        ("a.toml", b"env:\n  id: CartPole-v1\n", "configs are TOML"),
        ("a.toml", BASE_CONFIG.encode("utf-16"), "Save it as UTF-8"),
        ("a.toml", BASE_CONFIG.replace('"sgd"', "“sgd”").encode(), "line 10"),
        ("a.toml", BASE_CONFIG.replace("lr =", "lr\xa0=").encode(), "U+00A0"),
        ("a.toml", BASE_CONFIG.replace("lam =", "lambda = 1\nlam =").encode(), "given twice"),
        ("a.toml", f"```toml\n{BASE_CONFIG}```".encode(), "backticks"),
        ("a.toml", b"", "Name an environment"),
    ],
)
def test_invalid_file_raises(get_usage_error, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in get_usage_error(name)


def test_missing_file_suggests_a_similar_name(get_usage_error, config_path):
    assert f"Did you mean {config_path}?" in get_usage_error(config_path.with_name("run1.toml"))


def test_resolved_config_reruns_the_same_run(config_path, monkeypatch):
    monkeypatch.chdir(config_path.parent)
    status, out, _ = run_cli(
        "train", config_path, "steps=200", "dtype=float64", "head.initial_weight=1", *LOGGING_OVERRIDES
    )
    [directory] = config_path.parent.glob("runs/FrozenLake-v1_*")
    assert status == 0 and "Engine: compiled" in out and "Finished after 200 steps" in out
    assert 'engine = "compiled"' in (directory / "config.toml").read_text()
    rerun_directory = config_path.parent / "[b]répétition 2"
    assert (
        f"Run directory: {rerun_directory}"
        in run_cli("train", directory / "config.toml", "--out", rerun_directory).out
    )
    assert_same_run(rerun_directory, directory)


CUSTOM_MODULE = """
import torch
import rl_torch as rl

class Features(torch.nn.Module):
    def __init__(self, n_inputs, scale: float = 1.0):
        super().__init__()
        self.n_features, self.scale = n_inputs, scale

    def forward(self, obs):
        return torch.ones_like(obs) * self.scale

class Head(torch.nn.Module):
    def __init__(self, features, n_outputs):
        super().__init__()
        self.features, self.weight = features, torch.nn.Parameter(torch.zeros(n_outputs))

    def forward(self, obs):
        return self.features(obs)[:, :1] * self.weight

class Method(rl.TDLambda):
    def __init__(self, head, optimizer, *, goal: float, **settings):
        super().__init__(head, optimizer, **settings)
        self.goal = goal

    def target(self, t):
        return self.goal

class Optimizer(torch.optim.SGD):
    def __init__(self, params, halvings: int = 0):
        super().__init__(params, lr=0.5**halvings)

def act(obs):
    return 1

def broken(obs):
    return obs.no_such_thing
"""


@pytest.fixture
def custom_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom_parts.py").write_text(CUSTOM_MODULE)
    yield
    sys.modules.pop("custom_parts", None)


def test_config_imports_custom_classes(custom_parts):
    parts = [
        f"{part}.kind=custom_parts:{part.title()}" for part in ("features", "head", "method", "optimizer")
    ]
    keys = "features.scale=2", "method.goal=3", "optimizer.halvings=4", "policy.kind=custom_parts:act"
    status, out, _ = run_cli(
        "train", "env=CartPole-v1", *parts, *keys, "steps=1", *LOGGING_OVERRIDES, "--out", "run"
    )
    assert status == 0 and "Engine: autograd, because" in out
    del sys.modules["custom_parts"]
    assert rl.load("run").weight.tolist() == [0.5**4 * 3 * 2]  # lr × error × gradient
    assert (
        read_checkpoint("run")["method"]["parts"]["current_transition"]["next_obs"][1] > 0.1
    )  # pushed right
    assert run_cli("resume", "run", "steps=2").status == 0


def test_error_in_the_users_code_names_its_line(custom_parts, tmp_path):
    settings = "env=CartPole-v1", "policy=custom_parts:broken", "engine=autograd"
    status, _, err = run_cli("train", *settings, *LOGGING_OVERRIDES, "--out", "run")
    assert (
        status == 2
        and "no_such_thing" in err
        and f"custom_parts.py, line {CUSTOM_MODULE.count(chr(10))}" in err
    )
    assert not (tmp_path / "run").exists()


def test_help_and_an_unknown_key_do_not_import_torch():
    script = """
import sys
from rl_torch.cli import main
for arguments in (["--help"], ["train", "--help"], ["train", "stpes=1"]):
    try:
        main(arguments)
    except SystemExit:
        pass
assert not {"torch", "numba"} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (
        "resume" in process.stdout and "--out" in process.stdout and "Did you mean steps?" in process.stderr
    )


EXAMPLE_PATHS = [
    path for path in sorted(ROOT.glob("configs/*.toml")) if "minatar" not in path.read_text("utf-8").lower()
]


@pytest.mark.filterwarnings("ignore::rl_torch.core.errors.RunWarning")
@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_config_runs_and_its_resolved_form_is_stable(path):
    experiment = Experiment(parse_arguments([str(path), "engine=autograd", "steps=3"]))
    assert Experiment(tomllib.loads(experiment.text)).text == experiment.text
    assert experiment.create_run().execute().steps == 3 and path.read_bytes().startswith(b"# ")


def test_there_is_a_config_for_every_method_and_for_each_head_of_vectors():
    configs = [read_config(path) for path in EXAMPLE_PATHS]
    assert {c["method"].get("kind") for c in configs if "method" in c} >= kinds.KINDS["method"].keys()
    assert {c["head"].get("kind") for c in configs if "head" in c} >= {"linear", "polynomial", "mlp"}


def test_reference_in_the_docs_is_current():
    assert config_reference.PAGE.read_text("utf-8") == config_reference.render_page(), (
        "Run python tests/config_reference.py"
    )
