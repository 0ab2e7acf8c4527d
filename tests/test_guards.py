"""Whatever a user changes, in mid-episode too, the compiled engine gives what autograd gives."""

import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import (
    create_episodes,
    create_mlp_head,
    create_sgd,
    create_table_head,
    create_tile_head,
    get_weights,
    step_through,
)
from torch import nn

import rl_torch as rl

STEPS = create_episodes((12,))[0]


def run_with_change(make_head, change, engine, cls=rl.TDLambda, **settings):
    head = make_head()
    method = cls(head, create_sgd(head, 0.02), gamma=0.9, engine=engine, **settings or {"lam": 0.8})
    step_through(method, STEPS[:5])
    torch.manual_seed(1)
    change(method)
    step_through(method, STEPS[5:])
    return get_weights(head), method.engine


def first_parameter(method):
    return next(method.head.parameters())


def halve_in_place(method):
    first_parameter(method).data.mul_(0.5)


def replace_data(method):
    nn.utils.vector_to_parameters(torch.tensor(get_weights(method.head) * 0.5), method.head.parameters())


def replace_layer(method):
    method.head.layers[-1] = nn.Linear(16, 1).double()
    method.optimizer.add_param_group({"params": method.head.layers[-1].parameters()})


CHANGES = {
    "lam": (lambda method: setattr(method, "lam", 0.1), "compiled"),
    "lr": (lambda method: method.optimizer.param_groups[0].update(lr=0.1), "compiled"),
    "momentum": (lambda method: method.optimizer.param_groups[0].update(momentum=0.5), "compiled"),
    "weights": (halve_in_place, "compiled"),
    "data": (replace_data, "compiled"),
    "shared memory": (lambda method: method.head.share_memory(), "compiled"),
    "optimizer state": (
        lambda method: method.optimizer.load_state_dict(method.optimizer.state_dict()),
        "compiled",
    ),
    "forward hook": (lambda method: method.head.register_forward_hook(lambda m, i, out: 2 * out), "autograd"),
    "gradient hook": (lambda method: first_parameter(method).register_hook(lambda g: 2 * g), "autograd"),
    "optimizer hook": (
        lambda m: m.optimizer.register_step_post_hook(lambda *_: halve_in_place(m)),
        "autograd",
    ),
    "patched target": (lambda method: setattr(method, "target", lambda t: 1.0), "autograd"),
}
MLP_CHANGES = {
    "frozen": lambda method: first_parameter(method).requires_grad_(False),
    "slope": lambda method: setattr(method.head.layers[2], "negative_slope", 0.5),
    "activation": lambda method: method.head.layers.__setitem__(2, nn.Tanh()),
    "layer": replace_layer,
}


@pytest.mark.parametrize("head", [create_mlp_head, create_tile_head])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(head, name):
    change, engine = CHANGES[name]
    actual = run_with_change(head, change, "auto")
    assert actual[1] == engine
    assert_allclose(actual[0], run_with_change(head, change, "autograd")[0], atol=1e-10)
    is_unchanged = np.allclose(
        actual[0], run_with_change(head, lambda method: None, "autograd")[0], atol=1e-10
    )
    assert is_unchanged == (name in ("shared memory", "optimizer state"))  # which keep every value


@pytest.mark.parametrize("name", MLP_CHANGES)
def test_a_changed_network_is_traced_again(name):
    actual, expected = (
        run_with_change(create_mlp_head, MLP_CHANGES[name], engine)[0] for engine in ("compiled", "autograd")
    )
    assert_allclose(actual, expected, atol=1e-10)
    assert not np.allclose(actual, run_with_change(create_mlp_head, lambda method: None, "autograd")[0])


def test_a_window_survives_a_change_of_engine():
    hook = CHANGES["forward hook"][0]
    assert_allclose(
        *(
            run_with_change(create_mlp_head, hook, engine, rl.NStepTD, n=4)[0]
            for engine in ("auto", "autograd")
        ),
        atol=1e-10,
    )


def test_traces_follow_their_parameter(engine):
    head = create_mlp_head()
    step_through(
        method := rl.TDLambda(head, create_sgd(head, 0.01), gamma=0.9, lam=0.8, engine=engine), STEPS[:5]
    )
    before = {name: trace.clone() for name, trace in method.traces.items()}
    head.float()
    assert all(method.traces[name].equal(trace.float()) for name, trace in before.items())
    assert all(np.isfinite(step_through(method, STEPS[5:])))


GAIN = 1.0


class Tunable(nn.Module):
    bias = 0.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.scale, self.powers = nn.Linear(2, 1).double(), 1.0, [1]
        self.options, self.shift = types.SimpleNamespace(offset=0.0), torch.zeros(1, dtype=torch.float64)

    def forward(self, obs):
        value = self.layer(obs ** self.powers[0]) * (self.scale * GAIN) + self.options.offset + self.bias
        return value + self.shift * 2 if self.training else -value


@pytest.mark.parametrize(
    "change",
    [
        lambda head, patch: setattr(head, "scale", 2.0),
        lambda head, patch: head.eval(),
        lambda head, patch: head.powers.__setitem__(0, 2),
        lambda head, patch: setattr(head.options, "offset", 1.0),
        lambda head, patch: head.shift.add_(1),
        lambda head, patch: patch.setattr(Tunable, "bias", 1.0),
        lambda head, patch: patch.setitem(globals(), "GAIN", 3.0),
    ],
)
def test_whatever_a_users_forward_reads_is_watched(change):
    results = []
    for engine in ("compiled", "autograd"):
        with pytest.MonkeyPatch.context() as patch:
            results.append(
                run_with_change(Tunable, lambda method, patch=patch: change(method.head, patch), engine)[0]
            )
    assert_allclose(*results, atol=1e-10)
    assert not np.allclose(results[0], run_with_change(Tunable, lambda method: None, "autograd")[0])


def test_auto_compiles_no_code_of_the_users():
    class Renamed(rl.MLPValue):
        pass

    class Method(rl.TDLambda):
        pass

    for head, cls, engine in (
        (Renamed(2), rl.TDLambda, "compiled"),
        (Tunable(), rl.TDLambda, "autograd"),
        (create_mlp_head(), Method, "autograd"),
    ):
        assert cls(head, create_sgd(head), gamma=1, lam=0).engine == engine


def test_a_pending_backward_pass_fails_and_does_not_lie(engine):
    head = create_mlp_head()
    method = rl.TDLambda(head, create_sgd(head), gamma=0.9, lam=0.8, engine=engine)
    step_through(method, STEPS[:1])
    pending = head(torch.ones(1, 2))
    step_through(method, STEPS[1:2])
    with pytest.raises(RuntimeError, match="inplace operation"):
        pending.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rollouts_may_switch_gradients_off(engine, mode):
    head = create_mlp_head()
    method = rl.TDLambda(head, create_sgd(head, 0.02), gamma=0.9, lam=0.8, engine=engine)
    with mode():
        step_through(method, STEPS)
    assert_allclose(
        get_weights(head), run_with_change(create_mlp_head, lambda method: None, "autograd")[0], atol=1e-10
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_runs_on_autograd(dtype):
    head = create_table_head(2).to(dtype)
    method = rl.TDLambda(head, create_sgd(head, 0.5), gamma=1, lam=1)
    method.step(0, 0, 1, False)
    method.step(1, 1, 0, True)
    assert (method.engine, head.weight.tolist()) == ("autograd", [[0.5, 0.5]])


def test_the_autograd_engine_never_imports_numba():
    program = """
import sys, gymnasium, torch, rl_torch as rl
head = rl.LinearValue(4)
method = rl.TDLambda(head, torch.optim.SGD(head.parameters()), gamma=1, lam=0, engine="autograd")
rl.train(gymnasium.make("CartPole-v1"), method, steps=50)
sys.exit("numba" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
