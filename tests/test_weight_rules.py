"""Optimizers as per-weight rules."""

import numpy as np
import pytest
import reference
import torch
from numpy.testing import assert_allclose
from reference import Model
from support import create_episodes, create_mlp_head, get_weights, step_through

import rl_torch as rl


class RMSPropWithTraces(rl.optim.TraceOptimizer):
    buffers = ("square",)
    beta = 0.9

    def update(self, ops, error):
        ops.map_weights(self.update_weight, error)

    def update_weight(self, p, error):
        p.square = self.beta * p.square + (1 - self.beta) * p.g**2
        p.w += p.lr * error * p.z / (p.square.sqrt() + 0.1)


def update_idbd_weight(p, error, meta_lr):
    p.log_gain += meta_lr * error * p.g * p.h
    step_size = p.lr * torch.exp(p.log_gain)
    p.w += step_size * error * p.z
    p.h = p.h * torch.clamp(1 - step_size * p.g * p.z, min=0.0) + step_size * error * p.z


class IDBD(rl.optim.TraceOptimizer):
    """Sutton, 1992, in the form for TD(λ) of Kearney et al., arXiv 1804.03334."""

    buffers = ("log_gain", "h")

    def update(self, ops, error):
        ops.map_weights(update_idbd_weight, error, 2.0)


def apply_every_function(p, error):
    previous = p.total
    p.total += torch.where(p.g > 0, torch.log(1 + torch.square(p.g)), -abs(p.z)) + torch.sign(p.g) * p.g**3
    p.w -= p.lr * torch.minimum(torch.maximum(previous, p.z), torch.abs(p.g)) * error
    return p.total * (p.z <= 0)


class Elaborate(rl.optim.TraceOptimizer):
    """It also uses each operation that is defined through `map_weights`."""

    buffers = ("square", "total")

    def update(self, ops, error):
        total = ops.map_weights(apply_every_function, error)
        ops.average_squares(0.5)
        gradient_size, trace_size = ops.scaled_squares(0.9, 0.1)
        ops.move_scaled(error / (1 + abs(total) + gradient_size + trace_size + ops.trace_size()), 0.9, 0.1)


def create_rmsprop_step():
    square = 0

    def compute_step(error, z, g):
        nonlocal square
        square = 0.9 * square + 0.1 * g**2
        return 0.001 * error * z / (np.sqrt(square) + 0.1)

    return compute_step


def create_idbd_step():
    log_gain = h = 0

    def compute_step(error, z, g):
        nonlocal log_gain, h
        log_gain = log_gain + 2.0 * error * g * h
        step_size = 0.001 * np.exp(log_gain)
        h = h * np.maximum(1 - step_size * g * z, 0) + step_size * error * z
        return step_size * error * z

    return compute_step


def learn_weights(optimizer_class, engine):
    head = create_mlp_head()
    step_through(
        rl.TDLambda(head, optimizer_class(head.parameters(), 0.001), gamma=0.9, lam=0.8, engine=engine),
        create_episodes(),
    )
    return get_weights(head)


@pytest.mark.parametrize(
    ("optimizer_class", "create_step"), [(RMSPropWithTraces, create_rmsprop_step), (IDBD, create_idbd_step)]
)
def test_a_rule_equals_its_numpy_reference(engine, optimizer_class, create_step):
    expected = reference.td_lambda(
        Model(create_mlp_head()), create_episodes(), None, 0.9, 0.8, move=create_step()
    )
    assert_allclose(learn_weights(optimizer_class, engine), expected, atol=1e-12)


def test_the_compiled_functions_equal_torchs():
    assert_allclose(learn_weights(Elaborate, "compiled"), learn_weights(Elaborate, "autograd"), atol=1e-12)


def test_a_buffer_that_is_not_listed_is_named(engine):
    with pytest.raises(ValueError, match="buffers must list 'square'"):
        learn_weights(type("Unlisted", (RMSPropWithTraces,), {"buffers": ()}), engine)
