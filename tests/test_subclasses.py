"""Users' own methods and optimizers: they take effect on autograd, and compile on request."""

import math
import sys

import gymnasium as gym
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import Model
from support import (
    create_episodes,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
    step_through,
)

import rl_torch as rl


def apply_tanh(x):
    return math.tanh(x)


class Fading(rl.TDLambda):
    sharpness = 2.0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.updates, self._gains = 0, np.array([1.0, 0.5])

    def trace_decay(self, t):
        return super().trace_decay(t) * apply_tanh(self.sharpness * abs(t.obs[0])) * self._gains[1]

    def update(self, t):
        self.updates += 1
        return rl.TDLambda.update(self, t)


def test_a_subclass_gives_the_same_on_both_engines_as_its_attributes_change():
    methods = [
        Fading(head := create_tile_head(), create_sgd(head), gamma=0.9, lam=0.8, engine=e)
        for e in ("auto", "compiled")
    ]
    for method in methods:
        step_through(method, create_episodes())
        method.sharpness, method._gains[1] = 0.5, 1.0
        step_through(method, create_episodes())
    assert [(method.engine, method.updates) for method in methods] == [("autograd", 50), ("compiled", 50)]
    assert_allclose(*(get_weights(method.head) for method in methods), atol=1e-10)
    assert not np.allclose(
        get_weights(head),
        reference.td_lambda(Model(create_tile_head()), create_episodes() * 2, 0.1, 0.9, 0.8),
    )


def test_a_compiled_subclass_trains_in_the_compiled_loop():
    env, head = gym.make("MountainCar-v0"), create_tile_head(3)
    method = Fading(head, create_sgd(head), gamma=0.9, lam=0.8, engine="compiled")
    assert rl.train(env, method, rl.EpsilonGreedy(0.1), steps=450).steps == method.updates == 450


class SignDescent(rl.optim.TraceOptimizer):
    def update(self, ops, error):
        ops.move(math.copysign(1.0, error))


@pytest.mark.parametrize(("requested", "engine"), [("auto", "autograd"), ("compiled", "compiled")])
def test_a_users_optimizer(requested, engine):
    head = create_mlp_head()
    expected = reference.td_lambda(
        Model(head), create_episodes(), None, 0.9, 0.8, move=lambda d, z, g: 0.01 * np.sign(d) * z
    )
    step_through(
        method := rl.TDLambda(
            head, SignDescent(head.parameters(), 0.01), gamma=0.9, lam=0.8, engine=requested
        ),
        create_episodes(),
    )
    assert method.engine == engine
    assert_allclose(get_weights(head), expected, atol=1e-10)


class Remembering(rl.TDLambda):
    def target(self, t):
        self.log.append(t.reward)
        return t.reward


class Rounding(rl.TDLambda):
    total = 0

    def target(self, t):
        self.total += t.reward
        return t.reward


@pytest.mark.parametrize(("method_class", "cause"), [(Remembering, "'log'"), (Rounding, "total")])
def test_what_cannot_compile_names_the_cause_and_the_line(method_class, cause):
    method = method_class(head := create_tile_head(), create_sgd(head), gamma=0.9, lam=0.8, engine="compiled")
    method.log = []
    with pytest.raises(
        rl.CompileError, match=rf"{method_class.__name__} at test_subclasses.py, line \d+.*{cause}"
    ) as error:
        step_through(method, create_episodes())
    assert len(str(error.value)) < 300 and not head.weight.any()


def test_a_users_rule_cannot_read_out_of_bounds():
    class Reaching(rl.TDLambda):
        def target(self, t):
            return t.obs[int(t.reward)]

    with pytest.raises(IndexError):
        Reaching(head := create_tile_head(), create_sgd(head), gamma=1, lam=0, engine="compiled").step(
            [0.0, 0.0], 10**6, None, True
        )


USER_MODULE = """
{prefix}import math
import types

import rl_torch as rl

constants = types.ModuleType("constants")
constants.GAIN = 1.0


class Saturating(rl.TDLambda):
    def reward(self, t):
        return constants.GAIN * math.tanh(t.reward)
"""


def test_a_subclass_may_import_lazily_and_read_a_modules_constants(tmp_path):
    path = tmp_path / "user_module.py"
    path.write_text(USER_MODULE.format(prefix="lazy " if sys.version_info >= (3, 15) else ""))
    exec(compile(path.read_text(), path, "exec"), namespace := {"__name__": "user_module"})
    method = namespace["Saturating"](
        head := create_table_head(1), create_sgd(head, 1.0), gamma=1, lam=0, engine="compiled"
    )
    for gain in (1.0, 3.0):
        namespace["constants"].GAIN = gain
        method.step(0, 0.5, 0, True)
        assert head.weight.item() == pytest.approx(gain * math.tanh(0.5))
