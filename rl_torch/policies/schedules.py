"""Schedules for the settings of policies."""

from collections.abc import Callable

from rl_torch.core.structs import Count, Number, Struct

Schedule = Callable[[int], float]


class LinearSchedule(Struct):
    """From `start` to `end` over the first `steps` steps of a run, and `end` after that."""

    start, end, steps = Number(), Number(), Count()

    def __init__(self, start: float, end: float, steps: int) -> None:
        self.start, self.end, self.steps = start, end, steps

    def get_value(self, step: int) -> float:
        return self.end if step >= self.steps else self.start + (self.end - self.start) * (step / self.steps)

    def __call__(self, step: int) -> float:
        return self.get_value(step)
