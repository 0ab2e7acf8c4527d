"""Methods in mid-episode, for each stored format.

To add a format's fixture, run this file with that release installed: `python tests/method_fixtures.py PATH`.
"""

import sys

import numpy as np
import torch
from support import create_episodes, get_weights, step_through

import rl_torch as rl

STEPS = create_episodes((12,), n_actions=2, terminating=False)[0]
SAVED_AT = 5


class Counting(rl.TDLambda):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.update_count, self.action_counts = 0, np.zeros(2)

    def weight(self, t):
        return self.action_counts[t.action] / self.update_count

    def update(self, t):
        self.update_count += 1
        self.action_counts[t.action] += 1
        return super().update(t)


def create_tiles():
    return rl.LinearValue(rl.TileCoding([0, 0], [1, 1], tilings=2, tiles=2), 2).double()


def create_mlp():
    torch.manual_seed(0)
    return rl.MLPValue(2, (3,), 2, normalize=True, scale_rewards=True).double()


def create_sgd(parameters):
    return torch.optim.SGD(parameters, 0.02)


LAM, N = {"lam": 0.8}, {"n": 3}
SETTINGS = {
    **dict.fromkeys(
        [rl.TDLambda, rl.TrueOnlineTDLambda, rl.SwiftTD, rl.LambdaReturn, rl.LSTD, Counting], LAM
    ),
    **dict.fromkeys([rl.EmphaticTDLambda, rl.DifferentialTDLambda, rl.TDRC, rl.TDC, rl.QRC], LAM),
    **{rl.GradientMC: {}, rl.NStepTD: N, rl.DifferentialNStepTD: N, rl.TruncatedLambdaReturn: LAM | N},
}
# By name: the method, the head, the optimizer, the engine and the number of environments.
CASES = {cls.__name__: (cls, create_tiles, create_sgd, "autograd", None) for cls in SETTINGS}
for optimizer in (
    torch.optim.Adam,
    torch.optim.RMSprop,
    rl.optim.ObGD,
    rl.optim.Intentional,
    rl.optim.Adaptive,
):
    CASES[optimizer.__name__] = rl.TDLambda, create_mlp, optimizer, "auto", None
CASES |= {
    "SampleAverage": (rl.TDLambda, create_tiles, rl.optim.SampleAverage, "compiled", None),
    "deferred updates": (rl.TDLambda, create_tiles, create_sgd, "compiled", None),
    "vector traces": (rl.TDLambda, create_mlp, rl.optim.ObGD, "auto", 2),
    "vector optimizer": (rl.TDLambda, create_mlp, rl.optim.Intentional, "auto", 2),
    "vector windows": (rl.NStepTD, create_tiles, create_sgd, "autograd", 2),
}


def create_method(name):
    cls, create_head, create_optimizer, engine, _ = CASES[name]
    head = create_head()
    parts = [head] if cls is rl.LSTD else [head, create_optimizer(head.parameters())]
    return cls(*parts, gamma=0.9, engine=engine, **SETTINGS[cls])


def run_steps(name, method, steps):
    if CASES[name][-1] is None:
        step_through(method, steps, control=True)
        return
    for s in steps:
        obs, next_obs = (np.stack([point, 1 - point]) for point in (s.obs, s.next_obs))
        actions = {"action": [s.action] * 2, "next_action": [s.next_action] * 2}
        method.step(obs, [s.reward, 1.0], next_obs, [False] * 2, [s.truncated] * 2, **actions)


if __name__ == "__main__":
    fixtures = {}
    for name in CASES:
        run_steps(name, method := create_method(name), STEPS[:SAVED_AT])
        state = method.state_dict()
        run_steps(name, method, STEPS[SAVED_AT:])
        fixtures[name] = {"state": state, "final_weights": torch.from_numpy(get_weights(method.head))}
    torch.save(fixtures, sys.argv[1])
