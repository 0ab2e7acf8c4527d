"""What the methods that wait for later rewards share."""

from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from rl_torch.core.structs import FloatArray
from rl_torch.core.transition import Transition
from rl_torch.methods.base import Method
from rl_torch.methods.window import Window


class ForwardView(Method):
    """Updates are made one at a time, oldest first, each with the estimate and gradient of that moment."""

    _per_instance_names: ClassVar = (*Method._per_instance_names, "window")
    window: Window

    def apply_gradient_step(self, t: Transition, target: float, weight: float) -> float:
        """w += α·weight·(target − v(s))·∇v(s)."""
        error = target - self.ops.accumulate(t.obs, t.action, 0.0, weight)
        self.ops.apply(error)
        return error

    def update_oldest(self) -> float:
        """Removes the oldest transition from the window, and makes its update. Returns the error."""
        target, weight = self.window.take_target()
        return self.apply_gradient_step(self.window.pop(), target, weight)

    def make_updates(self, count: int) -> float:
        """`count` calls of `update_oldest`. In a vector run, each after the first waits for a commit."""
        self.window.position = 0
        if self._is_vector:
            self.current_transition.pending_count = count - 1
            return self.update_oldest()
        total = 0.0
        for _ in range(count):
            total += self.update_oldest()
        return total / count

    def update_ready_transitions(self, t: Transition, n: int) -> float | None:
        """Adds `t`, and updates each transition that now has n rewards, or will get no more."""
        self.window.append(t)
        count = len(self.window) - (0 if t.ends_episode else n - 1)
        return self.make_updates(count) if count > 0 else None

    def end_episode(self) -> None:
        self.ops.clear()
        self.window.clear()

    def __init__(self, head: nn.Module, optimizer: Optimizer, **settings: Any) -> None:
        self.window = Window()
        super().__init__(head, optimizer, **settings)

    def _allocate_arrays(self, obs_size: int, n_actions: int) -> None:
        super()._allocate_arrays(obs_size, n_actions)
        self.window = Window(obs_size, n_actions)

    def _predict_update(self) -> tuple[FloatArray, int]:
        return self.window[0][:2] if len(self.window) else super()._predict_update()

    def _continue_update(self) -> float:
        return self.update_oldest()

    def _needs_capacity(self) -> bool:
        return self.window.is_nearly_full()
