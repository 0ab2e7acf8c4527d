"""What only the autograd engine can run."""

import numpy as np
import pytest
import torch
from support import create_sgd
from torch import nn

import rl_torch as rl

OBS = np.array([1.0, 2.0], np.float32)


def create_td(head, optimizer=None):
    return rl.TDLambda(head, optimizer or create_sgd(head), gamma=0.9, lam=0.5, engine="autograd")


def test_dropout_updates_only_the_weights_that_it_kept():
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 1, bias=False))
    nn.init.zeros_(head[1].weight)
    torch.manual_seed(0)
    create_td(head).step(np.ones(64, np.float32), 1.0, None, True)
    assert head[1].weight.unique().tolist() == pytest.approx([0, 0.1 * 2])  # α·δ·(1 / kept share)


def test_an_unused_parameter_stays_where_it_is():
    head = rl.LinearValue(2)
    head.spare = nn.Parameter(torch.ones(3))
    (method := create_td(head)).step(OBS, 1.0, OBS, False)
    assert head.spare.tolist() == [1, 1, 1] and not method.traces["spare"].any()
    assert head.weight[0].tolist() == pytest.approx([0.1, 0.2, 0.1])


@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_gradients(cls):
    head = nn.Embedding(4, 1, sparse=True)
    nn.init.zeros_(head.weight)
    create_td(head, cls(head.parameters(), lr=0.1)).step(2, 1.0, None, True)
    assert head.weight[:, 0].tolist() == pytest.approx([0, 0, 0.1, 0])  # Adam's first step is lr too


def test_a_gradient_that_is_the_seed_itself_is_not_worn_away():
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.values = nn.Parameter(torch.zeros(1, 2))

        def forward(self, obs):
            return self.values

    method = create_td(head := Constant())
    for _ in range(3):
        method.step(OBS, 1.0, None, True, action=1)
    assert head.values[0].tolist() == pytest.approx([0, 1 - 0.9**3])


def test_batch_norm_is_rejected_while_training_and_is_a_fixed_scaling_in_eval_mode():
    head = nn.Sequential(nn.BatchNorm1d(2, affine=False, eps=1e-12), nn.Linear(2, 1, bias=False))
    nn.init.zeros_(head[1].weight)
    head[0].running_var.fill_(4)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        create_td(head).step(OBS, 1.0, None, True)
    create_td(head.eval()).step(OBS, 1.0, None, True)
    assert head[1].weight[0].tolist() == pytest.approx(0.1 * OBS / 2)
