"""Each kernel against autograd, through heads as users write them."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import create_sgd, get_weights
from torch import nn
from torch.nn import functional as F

import rl_torch as rl


def assert_engines_agree(head, observations, dtype=torch.float64, requested="compiled"):
    *_, last_layer = head.children()
    counts = (module.n_outputs for module in (head, last_layer) if hasattr(module, "n_outputs"))
    output_count = next(counts, None) or last_layer.out_features
    actions = {"action": output_count - 1, "next_action": 0} if output_count > 1 else {}
    results = []
    for engine in ("autograd", requested):
        head_copy = copy.deepcopy(head).to(dtype)
        method = rl.TDLambda(head_copy, create_sgd(head_copy, 0.001), gamma=0.9, lam=0.8, engine=engine)
        errors = [method.step(a, 1.0, b, False, **actions) for a, b in itertools.pairwise(observations)]
        results.append(
            np.concatenate([errors, get_weights(head_copy), *(z.reshape(-1) for z in method.traces.values())])
        )
    assert method.engine == "compiled"
    tolerance = 1e-9 if dtype is torch.float64 else 2e-4
    assert_allclose(results[1], results[0], rtol=tolerance, atol=tolerance)


def create_observations(*shape):
    return list(np.random.default_rng(0).normal(size=(4, *shape)))


class FunctionHead(nn.Module):
    """A function between two linear layers, so that its forward and backward kernels both matter."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.first, self.shared = function, nn.Linear(3, 20), nn.Linear(20, 20)
        self.free, self.log = nn.Parameter(torch.randn(20)), []
        self.register_buffer("fixed", torch.randn(20))
        self.register_buffer("order", torch.randperm(20))
        with torch.no_grad():
            self.last = nn.Linear(function(self, self.first(torch.ones(1, 3))).numel(), 2)

    def forward(self, obs):
        return self.last(self.function(self, self.first(obs)).reshape(obs.shape[0], -1))


FUNCTIONS = {
    **{
        f.__name__: lambda m, x, f=f: f(x)
        for f in (
            F.relu,
            F.relu6,
            F.leaky_relu,
            F.elu,
            F.selu,
            F.gelu,
            F.silu,
            F.mish,
            F.softplus,
            F.hardtanh,
            F.glu,
        )
    },
    **{
        f.__name__: lambda m, x, f=f: f(x)
        for f in (torch.tanh, torch.sigmoid, torch.exp, torch.sin, torch.cos, torch.abs)
    },
    "gelu tanh": lambda m, x: F.gelu(x, approximate="tanh"),
    "in place": lambda m, x: F.relu((x * 2).add_(1), inplace=True),
    "powers": lambda m, x: (x**2 + 1).sqrt() + (x.square() + 1).log() - x**3 + (2 + x * x).rsqrt(),
    "arithmetic": lambda m, x: (1 - x) / (2 + m.free**2) * m.fixed - (-x) + torch.add(x, m.free, alpha=2),
    "clamp": lambda m, x: x.clamp(-0.3, 0.4) + x.clamp(min=0),
    "broadcast": lambda m, x: x[:, :4, None] * x[:, None, 4:9] + m.free[0],
    "moves": lambda m, x: x.view(-1, 4, 5).permute(0, 2, 1).flip(1)[:, ::2].transpose(1, 2).flatten(1),
    "index": lambda m, x: x[:, m.order] + x[:, [0] * 20],
    "cat": lambda m, x: torch.cat([x, x[:, 3:7].tanh(), m.free[None], torch.ones(1, 2)], dim=1),
    "stack": lambda m, x: torch.stack(x.chunk(2, -1), -1),
    "unpacking": lambda m, x: sum(part * k for k, part in enumerate(x.split(5, 1))),
    "shapes": lambda m, x: x.reshape(x.size(0), 2, x.shape[1] // 2) if x.dim() == 2 else x,
    "pad": lambda m, x: F.pad(x, (2, 1), value=0.5),
    "sums": lambda m, x: x.view(4, 5).sum(0) + x.view(5, 4).mean(-1) + x.mean() + x.sum(1, keepdim=True),
    "dueling": lambda m, x: x[:, :1] + x[:, 1:] - x[:, 1:].mean(1, keepdim=True),
    "maxima": lambda m, x: x.view(4, 5).amax(1).sum() + torch.maximum(x, m.free) + torch.minimum(x, m.fixed),
    "softmax": lambda m, x: x.softmax(-1),
    "norm by rows": lambda m, x: F.layer_norm(x.view(4, 5), (5,), m.free[:5], m.free[5:10]),
    "a layer twice": lambda m, x: m.shared(m.shared(x).tanh()) + x,
    "a layer on rows": lambda m, x: m.shared(torch.cat([x, x.sin()])),
    "matmul": lambda m, x: x @ m.shared.weight + x @ m.free,
    "gate": lambda m, x: m.shared(x) * x.sigmoid(),
    "parameters alone": lambda m, x: x * (1 - m.free.exp())[None] + m.shared.weight.T[0] / len(m.fixed),
    "length": lambda m, x: x.view(len(x), -1).to(next(m.parameters()).dtype),
    "detach": lambda m, x: x * x.detach(),
    "no dropout": lambda m, x: F.dropout(x, 0.5, training=False),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operation_matches_autograd(name, dtype):
    assert_engines_agree(FunctionHead(FUNCTIONS[name]), create_observations(3), dtype)


KINKS = {
    **{name: FUNCTIONS[name] for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "hardtanh", "abs")},
    "clamp": lambda m, x: x.clamp(min=0) + 2 * x.clamp(max=1) + 4 * x.clamp(-1, 6) + 8 * x.clamp(1, 1),
    "one bound": lambda m, x: x.clamp_min(0) + 2 * x.clamp_max(1),
    "ties": lambda m, x: (
        torch.maximum(x, x.flip(1)) + 2 * torch.minimum(x, 0 * m.fixed) + x.amax() + x.amin()
    ),
    "threshold": lambda m, x: F.softplus(x, threshold=1),
}


@pytest.mark.parametrize("name", KINKS)
def test_gradient_at_a_kink_matches_autograd(name):
    head = FunctionHead(KINKS[name])
    nn.init.zeros_(head.first.weight)
    head.first.bias.data = torch.tensor([-1.0, 0, 1, 6, 0] * 4)
    assert_engines_agree(head, create_observations(3)[:2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1},
        {"dilation": 2, "bias": False},
        {"padding": "same", "padding_mode": "reflect"},
    ],
)
def test_convolution_matches_autograd(options):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(2, 3, (3, 2), **options), nn.ReLU(), nn.Conv2d(3, 17, 2), nn.Flatten())
    head = nn.Sequential(body, nn.Linear(body(torch.zeros(1, 2, 7, 6)).numel(), 2))
    assert_engines_agree(head, create_observations(2, 7, 6), requested="auto")


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"sparse": True}])
def test_embedding_matches_autograd(options):
    head = nn.Sequential(nn.Embedding(5, 3, **options), nn.Flatten(), nn.Linear(6, 1))
    assert_engines_agree(
        head, [np.array(pair) for pair in [(0, 1), (4, 4), (1, 2), (3, 0)]], requested="auto"
    )


BOX = [-1, -1], [1, 1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "features",
    [
        2,
        rl.Polynomial(2, order=3),
        rl.Fourier(*BOX, 4),
        rl.RBF(*BOX),
        rl.TileCoding(*BOX, tilings=20, tiles=(2, 5)),
        rl.TileCoding(*BOX, hash_size=7, per_dimension=True),
        rl.Concatenate(rl.TileCoding([0], [1]), rl.TileCoding(*BOX), inputs=[[1], [0, 1]]),
        rl.Concatenate(rl.TileCoding(*BOX), rl.Raw(2)),
    ],
    ids=lambda features: type(features).__name__,
)
def test_builtin_features_and_heads_match_autograd(features, dtype):
    assert_engines_agree(
        rl.LinearValue(features, 3, initial_weight=0.1), create_observations(2), dtype, "auto"
    )
    assert_engines_agree(
        rl.MLPValue(features, (9,), activation="tanh"), create_observations(2), dtype, "auto"
    )


def test_features_pass_gradients_to_earlier_layers():
    head = nn.Sequential(nn.Linear(3, 2), rl.PolynomialValue(2, degree=3))
    nn.init.normal_(head[1].weight)
    assert_engines_agree(head, create_observations(3))


def test_conv_value_matches_autograd():
    head = rl.ConvValue((5, 6, 2), 4, (20,), 3, layer_norm=True, normalize=True, scale_rewards=True)
    assert_engines_agree(head, [image > 0 for image in create_observations(5, 6, 2)], requested="auto")


def test_dict_observations_match_autograd():
    class DictHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(4, 3), nn.Linear(5, 1)

        def forward(self, obs, unused=None):
            return self.out(torch.cat([self.embed(obs["room"]), obs["position"]], -1))

    assert_engines_agree(
        DictHead(), [{"room": k, "position": x} for k, x in enumerate(create_observations(2))]
    )


class RandomArchitecture(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng, width = random.Random(seed), 3
        self.blocks, self.joins = nn.ModuleList(), []
        for _ in range(rng.randint(1, 4)):
            join, units = (
                rng.choice(["plain", "residual", "gate", "cat"]),
                rng.choice([1, 2, 5, 15, 16, 17, 33, 64]),
            )
            units = width if join in ("residual", "gate") else units
            norm = [nn.LayerNorm(units, elementwise_affine=rng.random() < 0.5)] * (
                units > 2 and rng.random() < 0.5
            )
            activation = rng.choice([nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Identity])()
            self.blocks.append(
                nn.Sequential(nn.Linear(width, units, bias=rng.random() < 0.8), *norm, activation)
            )
            self.blocks[-1].requires_grad_(rng.random() < 0.8)
            self.joins.append(join)
            width = width + units if join == "cat" else units
        self.out, self.unused = nn.Linear(width, rng.choice([1, 3, 18])), nn.Linear(2, 2)
        self.n_outputs = self.out.out_features

    def forward(self, x):
        for block, join in zip(self.blocks, self.joins, strict=True):
            y = block(x)
            if join == "residual":
                y = x + y
            elif join == "gate":
                y = x * y.sigmoid()
            elif join == "cat":
                y = torch.cat([x, y], 1)
            x = y
        return self.out(x)


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_random_architecture_matches_autograd(seed):
    assert_engines_agree(RandomArchitecture(seed), create_observations(3))


def branch_on_value(m, x):
    return x if x.sum() > 0 else -x


def count_calls(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x


def modify_alias(m, x):
    same = x = x + 1
    x += 1
    return x * same


def scale_without_gradient(m, x):
    with torch.no_grad():
        scale = x.tanh()
    return x * scale


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x.cumsum(1), r"cumsum at test_tracing.py, line \d+"),
        (branch_on_value, r"gt at test_tracing.py, line \d+: `return x if"),
        (lambda m, x: F.dropout(x, 0.5), "dropout in training mode"),
        (lambda m, x: x + 1e-9 * torch.randn(20), "random numbers"),
        (lambda m, x: x + 1e-4 * random.random(), "random numbers"),
        (count_calls, "assigns to self.calls"),
        (lambda m, x: m.log.append(x) or x, "assigns to self.log"),
        (lambda m, x: x * m.fixed.add_(1), "own state"),
        (modify_alias, "disagrees with autograd"),
        (scale_without_gradient, "disagrees with autograd"),
    ],
)
def test_untraceable_head_raises_and_falls_back_to_autograd(function, message):
    head, obs = FunctionHead(function), np.ones(3, np.float32)
    initial = get_weights(head)
    with pytest.raises(rl.CompileError, match=message) as raised:
        rl.TDLambda(head, create_sgd(head), gamma=1, lam=0, engine="compiled").step(
            obs, 1, obs, True, action=0
        )
    assert len(str(raised.value)) < 250 and np.array_equal(get_weights(head), initial)
    method = rl.TDLambda(head, create_sgd(head), gamma=1, lam=0)
    method.step(obs, 1, obs, True, action=0)
    assert method.engine == "autograd" and not np.array_equal(get_weights(head), initial)
