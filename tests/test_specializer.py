"""Generated source: it means what the Python means, it can be read, and it is cached."""

import ast
import logging
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from support import create_sgd, create_table_head

import rl_torch as rl
from rl_torch.compiler.cache import SOURCE_DIRECTORY_VARIABLE
from rl_torch.compiler.guards.user_code import UserCode
from rl_torch.compiler.kernel import Kernel
from rl_torch.core.structs import EnumField, Real, StaticFlag, Struct, StructList

OFFSETS, MODE, MODES = np.array([0.5, 0.25]), "fast", ("slow", "fast")


class Counter(Struct):
    total = Real()

    def add_value(self, value, scale=2.0):
        self.total += scale * value
        return self

    def __len__(self):
        return 3


class TripleCounter(Counter):
    def add_value(self, value, scale=3.0):
        return super().add_value(value, scale=scale)


def apply_twice(function, value):
    function(value)
    return function(value)


class Sample(Struct):
    mode = EnumField("fast", "slow")
    has_missing = StaticFlag()

    def __init__(self):
        self.mode, self.samples = "fast", np.arange(3.0)
        self.mixed, self.uniform = (Counter(), TripleCounter()), StructList([Counter(), Counter()])

    @property
    def sample_sum(self):
        return self.samples.sum()

    @staticmethod
    def negate(value):
        return -value

    def compute_result(self, value: float) -> float:
        if self.has_missing:
            return self.missing
        result: float = 0.0
        for counter in self.mixed:
            result += apply_twice(counter.add_value, value).total
        first, second = self.uniform[0], self.uniform[len(self.uniform) - 1]
        (first if value > 0 else second).add_value(len(first))
        self.samples *= 2
        mode = self.mode
        result += sum([OFFSETS[k] * x for k, x in enumerate(self.samples[1:])])
        return (
            result
            + (mode == MODE)
            + 10 * (mode in ("slow", "other"))
            + self.negate(self.sample_sum)
            + first.total
        )


def test_a_kernel_computes_what_python_does():
    compiled, interpreted = Sample(), Sample()
    kernel = Kernel(compiled, "compute_result")
    for value, mode in ((1.5, "fast"), (-2.0, "slow")):
        compiled.mode = interpreted.mode = mode
        assert kernel(value) == interpreted.compute_result(value)
    assert compiled.uniform[1].total == 6


class Unsupported(Struct):
    count, gain, gains, mode = 0, 1.0, (1.0, 2.0), "fast"

    def read_gains(self) -> float:
        return self.gains[1] + (self.mode in MODES)

    def read_gain(self) -> float:
        return self.gain

    def unpack_floats(self) -> None:
        self.count, _ = self.gains

    def compare_local(self) -> bool:
        mode = "fast"
        return self.mode == mode


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("read_gain", "'gain' is not a number"),
        ("unpack_floats", "count is assigned a float"),
        ("compare_local", "can be compared only"),
    ],
)
def test_what_would_differ_from_python_is_an_error(name, cause):
    struct = Unsupported()
    struct.gain, struct.gains = [2.0], (3.0, 4.0)  # which hide the class's values
    UserCode(struct)
    assert Kernel(struct, "read_gains")() == struct.read_gains() == 5
    with pytest.raises(rl.CompileError, match=rf"at test_specializer.py, line \d+: .*{cause}"):
        Kernel(struct, name)


def test_the_setting_writes_out_source_that_names_the_users_lines(tmp_path, monkeypatch):
    class Doubling(Struct):
        gain = 2.0

        def scale_value(self, value: float) -> float:
            return self.gain * value

    monkeypatch.setenv(SOURCE_DIRECTORY_VARIABLE, str(tmp_path))
    struct = Doubling()
    UserCode(struct)
    assert Kernel(struct, "scale_value")(4.0) == 8.0
    text = next(tmp_path.glob("Doubling_scale_value_*.py")).read_text()
    line = Doubling.scale_value.__code__.co_firstlineno + 1
    assert ast.parse(text) and f"return self.gain * value  # test_specializer.py, line {line}" in text


SCRIPT = """
from rl_torch.compiler.kernel import Kernel
from rl_torch.core.structs import Struct

GAIN = {gain}

class Scaling(Struct):
    def scale_value(self, value: float) -> float:
        return GAIN * value
"""


def compile_script(path, text, edited_text=None):
    path.write_text(text)
    exec(compile(text, path, "exec"), namespace := {"__name__": "script"})
    path.write_text(edited_text or text)
    return Kernel(namespace["Scaling"](), "scale_value")


def test_a_users_class_is_cached_until_its_code_or_a_constant_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.config.DEBUG_CACHE", True)
    for text, expected, is_loaded in (
        (SCRIPT.format(gain=2.0), 2.0, False),
        ("# A comment moves the class.\n" + SCRIPT.format(gain=2.0), 2.0, True),
        (SCRIPT.format(gain=3.0), 3.0, False),
        (SCRIPT.format(gain=3.0).replace("GAIN *", "GAIN +"), 4.0, False),
    ):
        assert compile_script(tmp_path / "script.py", text)(1.0) == expected
        assert ("data loaded" in capsys.readouterr().out) == is_loaded


def test_a_file_that_was_edited_after_its_import_is_not_compiled(tmp_path):
    text = SCRIPT.format(gain=2.0)
    with pytest.raises(
        rl.CompileError, match=r"edited.py has changed since Scaling.scale_value was imported"
    ):
        compile_script(tmp_path / "edited.py", text, text.replace("GAIN *", "GAIN -"))


def test_code_with_no_source_is_named():
    exec(SCRIPT.format(gain=2.0), namespace := {"__name__": "script"})
    with pytest.raises(rl.CompileError, match=r"scale_value has no source code\. Define it in a file"):
        Kernel(namespace["Scaling"](), "scale_value")


def test_code_from_the_command_line_compiles():
    code = SCRIPT.format(gain=2.0) + "print(Kernel(Scaling(), 'scale_value')(2.0))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "4.0\n"


@pytest.mark.parametrize(("engine", "message_count"), [("auto", 1), ("autograd", 0)])
def test_train_says_once_why_auto_chose_autograd(caplog, engine, message_count):
    class Custom(rl.TDLambda):
        pass

    method = Custom(head := create_table_head(5), create_sgd(head), gamma=1, lam=0, engine=engine)
    with caplog.at_level(logging.WARNING, "rl_torch"):
        for _ in range(2):
            rl.train(gym.make("rl_torch/RandomWalk5-v0"), method, episodes=2)
    assert ["Custom runs your own code" in message for message in caplog.messages] == [True] * message_count
