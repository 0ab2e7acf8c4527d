"""MushroomRL's SARSA(λ) with 8 tilings on MountainCar. Prints steps per second for each line of input."""

import sys
import time

from mushroom_rl.algorithms.value import SARSALambdaContinuous
from mushroom_rl.approximators.parametric import LinearApproximator
from mushroom_rl.core import Core
from mushroom_rl.environments import Gym
from mushroom_rl.features import Features
from mushroom_rl.features.tiles import Tiles
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.parameters import Parameter

STEPS = 2000

env = Gym("MountainCar-v0", horizon=200, gamma=1.0)
space, n_actions = env.info.observation_space, env.info.action_space.n
features = Features(tilings=Tiles.generate(8, [8, 8], space.low, space.high))
agent = SARSALambdaContinuous(
    env.info,
    EpsGreedy(Parameter(0.01)),
    LinearApproximator,
    learning_rate=Parameter(0.1 / 8),
    lambda_coeff=0.9,
    features=features,
    approximator_params={
        "input_shape": (features.size,),
        "output_shape": (n_actions,),
        "n_actions": n_actions,
    },
)
core = Core(agent, env)
for _ in sys.stdin:
    start = time.perf_counter()
    core.learn(n_steps=STEPS, n_steps_per_fit=1, quiet=True)
    print(STEPS / (time.perf_counter() - start), flush=True)
