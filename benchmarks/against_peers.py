"""The same work in this package and in its peers."""

import subprocess
from pathlib import Path

import gymnasium as gym
import limits
import numpy as np
import torch
from peers.plain_torch import PlainSarsaLambda, PlainTDLambda
from timing import (
    create_meter,
    create_step_work,
    create_train_work,
    format_microseconds,
    format_rate,
    format_ratio,
    measure_in_turns,
    measure_rates,
    print_table,
)
from torch import nn

import rl_torch as rl

PEERS = Path(__file__).parent / "peers"
COLUMNS = ["Work", "Peer", "Peer's speed", "Ours", "Ratio", "Goal", "The machine's limit"]


def measure_with_peer(work, python, script, *args):
    """The peer's rate and ours. It runs in a process of its own, which times a interval when asked."""
    command, pipe = [python, PEERS / script, *map(str, args)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:

        def request_rate():
            print(file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        return measure_in_turns([request_rate, create_meter(work)])


def format_row(work, peer, peers, own, goal, limit, unit=format_rate):
    return (
        work,
        peer,
        unit(peers),
        unit(own),
        format_ratio(own / peers),
        goal,
        f"{unit(limit[0])}, {limit[1]}",
    )


def create_tile_work(method=rl.TDLambda, env=None):
    env = env or gym.make("MountainCar-v0")
    head = rl.LinearValue(rl.TileCoding.for_space(env.observation_space), 3)
    learner = method(head, torch.optim.SGD(head.parameters(), 0.1 / 8), gamma=1.0, lam=0.9)
    return create_train_work(env, learner, rl.EpsilonGreedy(0.01))


def measure_tile_rows(options):
    work, limit = "`train`: SARSA(λ), 8 tilings, MountainCar", limits.of_mountain_car()
    peers = [
        ("JAX", options.jax, ("jax_loop.py", "tiles"), "6×"),
        ("MushroomRL", options.mushroom, ("mushroom.py",), ""),
    ]
    for peer, python, script, goal in peers:
        if python:
            yield format_row(work, peer, *measure_with_peer(create_tile_work(), python, *script), goal, limit)
    try:
        from peers import swift_sarsa
    except ImportError:
        return
    learner = swift_sarsa.new_learner()
    speeds = measure_rates(lambda steps: swift_sarsa.train(learner, steps), create_tile_work(rl.SwiftTD))
    yield format_row("`train`: Swift-SARSA, the same", "swiftsarsa", *speeds, "", limit)


def measure_network_rows(options):
    for width in (16, 32, 64, 128, 256, 512) if options.jax else ():
        head = rl.MLPValue(4, (width, width), 2, layer_norm=True)
        method = rl.TDLambda(head, rl.optim.ObGD(head.parameters()), gamma=0.99, lam=0.8, bootstrap="max")
        own = create_train_work(gym.make("CartPole-v1"), method, rl.EpsilonGreedy(0.05))
        speeds = measure_with_peer(own, options.jax, "jax_loop.py", "mlp", width)
        work = f"`train`: Q(λ), ObGD, {width}×{width} MLP, CartPole"
        yield format_row(work, "JAX", *speeds, "2×", limits.of_network(head))


def create_mlp(width):
    layers = [nn.Linear(4, width), nn.LayerNorm(width), nn.LeakyReLU()]
    layers += [nn.Linear(width, width), nn.LayerNorm(width), nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 1))


class GatedDueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate = nn.Linear(4, 32), nn.Linear(4, 32)
        self.value, self.advantage = nn.Linear(32, 1), nn.Linear(32, 2)

    def forward(self, obs):
        hidden = torch.tanh(self.body(obs)) * torch.sigmoid(self.gate(obs))
        advantage = self.advantage(hidden)
        return self.value(hidden) + advantage - advantage.mean(-1, keepdim=True)


def measure_step_rows(options):
    vectors = torch.randn(1000, 4).numpy()
    images = (torch.rand(200, 10, 10, 4) < 0.1).float().numpy()
    cases = [
        ("64×64 MLP", lambda: create_mlp(64), vectors, None, "compiled", "40×"),
        ("a user's gated, dueling head", GatedDueling, vectors, 2, "compiled", "25×"),
        (
            "MinAtar network",
            lambda: rl.ConvValue((10, 10, 4), n_actions=3, layer_norm=True),
            images,
            3,
            "compiled",
            "5×",
        ),
        ("64×64 MLP on autograd", lambda: create_mlp(64), vectors, None, "autograd", "1.5×"),
        ("256×256 MLP on autograd", lambda: create_mlp(256), vectors, None, "autograd", "1×"),
        ("1000×1000 MLP on autograd", lambda: create_mlp(1000), vectors, None, "autograd", "1×"),
    ]
    for name, make_head, observations, n_actions, engine, goal in cases:
        peers, own = make_head(), make_head()
        plain = PlainSarsaLambda if n_actions else PlainTDLambda
        methods = [
            plain(peers, torch.optim.SGD(peers.parameters(), 1e-5), 0.9, 0.8),
            rl.TDLambda(own, torch.optim.SGD(own.parameters(), 1e-5), gamma=0.9, lam=0.8, engine=engine),
        ]
        speeds = measure_rates(*(create_step_work(method, observations, n_actions) for method in methods))
        yield format_row(
            f"`step`: {name}", "PyTorch by hand", *speeds, goal, limits.of_network(own), format_microseconds
        )


def run(options):
    torch.manual_seed(0)
    np.random.seed(0)
    parts = measure_tile_rows, measure_network_rows, measure_step_rows
    print_table(COLUMNS, (row for part in parts for row in part(options)))
