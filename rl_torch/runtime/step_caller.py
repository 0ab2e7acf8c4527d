"""Learning through `method.step`, which the loop bypasses unless a subclass overrides it."""

from typing import Any

import numpy as np

from rl_torch.backends.autograd.batched import evaluate
from rl_torch.core import spaces
from rl_torch.core.transition import NO_ACTION
from rl_torch.methods import Method
from rl_torch.runtime.progress import EnvState


class StepCaller:
    """Replaces the `Learner` in the loop."""

    def __init__(self, method: Method, state: EnvState, layout: spaces.Layout) -> None:
        self.method, self.transition, self.layout = method, state.transition, layout

    def process_observation(self, index: int) -> None:
        t, estimator = self.transition, self.method.main_estimator
        if t.needs_values and not t.terminated:
            assert estimator.inputs is not None
            dtype_reference = estimator.get_dtype_reference()
            [values] = evaluate(estimator.head, estimator.inputs, t.next_obs[None], dtype_reference)
            t.next_values[:] = list(map(estimator.divergence_detector.check_estimate, values.tolist()))

    def learn(self, index: int) -> bool:
        t, method = self.transition, self.method
        options: dict[str, Any] = {}
        if method.control:
            next_action = None if t.next_action == NO_ACTION else t.next_action
            options = {"action": t.action, "next_action": next_action}
        if method.bootstrap == "expected":
            options["next_probs"] = t.next_probs.copy()
        if method.bootstrap == "max" and not (t.mask.all() and t.next_mask.all()):
            options |= {"mask": t.mask.copy(), "next_mask": t.next_mask.copy()}
        if t.ratio != 1 or t.next_ratio != 1:
            options |= {"ratio": t.ratio, "next_ratio": t.next_ratio}
        obs, next_obs = map(self.layout.restore_observation, (t.obs, t.next_obs))
        error = method.step(obs, t.reward, next_obs, t.terminated, t.truncated, **options)
        t.error, t.mask[:] = np.nan if error is None else error, t.next_mask
        return False

    def open(self) -> None:
        """`step` opens and closes for itself."""

    close = open


def overrides_step(method: Method) -> bool:
    return type(method).step is not Method.step or "step" in vars(method)
