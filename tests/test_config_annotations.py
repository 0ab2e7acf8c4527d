"""A config's custom classes are read by their annotations, which need not all evaluate."""

import sys

import pytest
from run_support import LOGGING_OVERRIDES, run_cli

from rl_torch.experiments.config.parsing import ConfigError, parse_arguments
from rl_torch.experiments.experiment import Experiment

SOURCE = """
from typing import TYPE_CHECKING

import torch
import rl_torch as rl

if TYPE_CHECKING:
    from collections.abc import Sequence
    from gymnasium import Space
    from missing_package import Flag, Width

type Widths = Sequence[int]
type Switch = bool

class Features(rl.Raw):
    @classmethod
    def for_space(cls, space: Space, **kwargs: Flag) -> Features:
        return cls(space.shape[0], **kwargs)

class Head(torch.nn.Module):
    def __init__(
        self,
        features: rl.Raw,
        n_outputs: Width,
        width: int,
        flag: Flag | None = None,
        sizes: list[Width] = (),
        widths: Widths = (),
        switch: Switch = False,
        other: torch.nn.NoSuchLayer = None,
        bias=True,
    ) -> None:
        super().__init__()
        self.arguments = width, flag, sizes, widths, switch, other
        self.layers = torch.nn.Sequential(features, torch.nn.Linear(features.n_features, n_outputs, bias))

    def forward(self, obs: Space) -> Flag:
        return self.layers(obs)

class Method(rl.TDLambda):
    def __init__(self, head: Flag, optimizer: Flag, **settings: Flag):
        super().__init__(head, optimizer, **settings)

def act(obs: Space) -> Width:
    return 0
"""
PREAMBLES = {"deferred": "", "strings": "from __future__ import annotations"}
if sys.version_info >= (3, 15):
    PREAMBLES["lazy"] = "lazy from missing_package import Flag, Width\nlazy from gymnasium import Space"
OVERRIDES = [f"{part}.kind=annotated_parts:{part.title()}" for part in ("features", "head", "method")]
OVERRIDES += ["policy.kind=annotated_parts:act", "env.id=CartPole-v1", "engine=autograd", "head.width=1e2"]


@pytest.fixture(params=PREAMBLES, autouse=True)
def write_module(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "annotated_parts.py").write_text(PREAMBLES[request.param] + SOURCE)
    yield
    sys.modules.pop("annotated_parts", None)


def test_annotated_classes_train_and_resume():
    status, out, err = run_cli(
        "train", *OVERRIDES, "features.constant=false", "steps=2", *LOGGING_OVERRIDES, "--out", "run"
    )
    assert status == 0 and "Finished after 2 steps" in out, err
    assert run_cli("resume", "run", "steps=3").status == 0


def test_annotations_that_evaluate_still_convert():
    keys = "head.flag=true", "head.sizes=1,2", "head.widths=3,4", "head.switch=true", "head.other=x"
    arguments = Experiment(parse_arguments([*OVERRIDES, *keys])).head.arguments
    assert repr(arguments) == repr((100, True, [1, 2], [3, 4], True, "x"))


def test_string_for_an_unannotated_boolean_raises():
    with pytest.raises(ConfigError, match=r"head\.bias must be true or false"):
        Experiment(parse_arguments([*OVERRIDES, "head.bias=no"]))
