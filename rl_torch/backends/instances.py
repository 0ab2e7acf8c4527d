"""The instance axis: each environment of a vector run has its own trace, and they share the weights."""

from collections.abc import Callable
from typing import Any

from rl_torch.backends.estimator import Estimator
from rl_torch.core.ops import Ops
from rl_torch.core.snapshot.attributes import get_own_attributes
from rl_torch.core.structs import FloatArray, Integer, Real, StaticFlag, Struct, StructList, is_builtin
from rl_torch.core.transition import TransitionBuffer
from rl_torch.core.weight_rules import commit_per_visit, commit_scaled
from rl_torch.optim import Adaptive, Intentional, SampleAverage, TraceOptimizer

Rows = list[dict[str, Any]]  # for each instance, the values of its attributes by name
NOT_SHAREABLE = "This method keeps its own state per weight, so it cannot share a head between environments."


class AttributeTable:
    """Swaps the per-instance attributes of `owner`, which itself holds those of the selected instance."""

    def __init__(self, owner: Any, rows: Rows) -> None:
        self.owner, self.rows = owner, rows

    def save(self, index: int) -> None:
        row = self.rows[index]
        for name in row:
            row[name] = getattr(self.owner, name)

    def load(self, index: int) -> None:
        for name, value in self.rows[index].items():
            setattr(self.owner, name, value)


class Staging(Struct):
    """How the instances' steps of one optimizer are combined."""

    staged_count = Integer()
    correction, eps = Real(), Real()  # as `move_scaled` was given them
    steps_per_instance = StaticFlag()  # and not once, on the mean gradient
    is_isolated = StaticFlag()  # whether each step's changes to the buffers are undone until the commit
    isolates_weights = StaticFlag()  # as a user's rule may assign them
    # These divide the mean direction by the buffer, once. Visits add up, which makes the result a mean.
    defers_scaling, defers_visits = StaticFlag(), StaticFlag()

    def __init__(self, estimator: Estimator, create_table: Callable[[Any, Rows], AttributeTable]) -> None:
        optimizer = estimator.optimizer
        update = getattr(getattr(optimizer, "update", None), "__func__", None)
        self.steps_per_instance = isinstance(optimizer, TraceOptimizer)
        self.defers_scaling = update in (Adaptive.update, Intentional.update)
        self.defers_visits = update is SampleAverage.update
        self.isolates_weights = self.steps_per_instance and not is_builtin(update)
        self.is_isolated = self.isolates_weights or self.defers_scaling
        attributes = get_own_attributes(optimizer) if self.steps_per_instance else {}
        numbers = {name: value for name, value in attributes.items() if isinstance(value, int | float)}
        rows = estimator.optimizer_rows
        self.field_tables = (create_table(optimizer, rows),) if any(rows) else ()
        self.attribute_tables = (create_table(optimizer, [numbers]),) if numbers else ()


class StagedOps(Ops):
    """Each instance stages its update at the same weights, and `commit` then applies their mean.

    The mean is over the results: of the weights, and of a `TraceOptimizer`'s buffers. Any other optimizer
    steps once, on the mean gradient. The next class in the method resolution order does the arithmetic.
    """

    staging: Staging

    def select_traces(self, index: int) -> None:
        raise NotImplementedError

    def stage_trace(self, amount: float) -> None:
        """corrections += amount·z."""
        raise NotImplementedError

    def scale_corrections(self, factor: float) -> None:
        raise NotImplementedError

    def save_state(self) -> None:
        """Copies the optimizer's buffers, and the weights if they are isolated."""
        raise NotImplementedError

    def stage_state(self) -> None:
        """Adds up their changes since `save_state`, and undoes them."""
        raise NotImplementedError

    def commit_state(self, factor: float) -> None:
        """Applies `factor` times the sum of those changes."""
        raise NotImplementedError

    def step_on_corrections(self) -> None:
        """One step of a torch optimizer, with grad = −corrections."""
        raise NotImplementedError

    def prefetch_values(self, transitions: StructList[TransitionBuffer], index: int) -> None:
        """A hint that both observations of each transition from `index` on are about to be evaluated."""

    def select_instance(self, previous_index: int, index: int) -> None:
        self.select_traces(index)
        for table in self.staging.field_tables:
            table.save(previous_index)
            table.load(index)

    def apply(self, error: float) -> None:
        staging = self.staging
        self.divergence_detector.check_finite(error)
        if not staging.steps_per_instance:
            self.stage_trace(error / self.unit())
        else:
            for table in staging.attribute_tables:  # so that a user's count of steps counts vector steps
                if staging.staged_count:
                    table.load(0)
                else:
                    table.save(0)
            if staging.is_isolated and not staging.staged_count:
                self.save_state()
            self.step_trace_optimizer(error / self.unit())
            if staging.is_isolated:
                self.stage_state()
        staging.staged_count += 1

    def step_trace_optimizer(self, error: float) -> None:
        self.optimizer.update(self, error)

    def move(self, amount: float) -> None:
        self.stage_trace(amount)

    def move_scaled(self, amount: float, correction: float, eps: float) -> None:
        if self.staging.defers_scaling:
            self.stage_trace(amount)
            self.staging.correction, self.staging.eps = correction, eps
        else:
            super().move_scaled(amount, correction, eps)

    def move_per_visit(self, amount: float) -> None:
        if self.staging.defers_visits:
            self.stage_trace(amount)
        else:
            super().move_per_visit(amount)

    def features(self, obs: FloatArray, action: int) -> int:
        raise ValueError(NOT_SHAREABLE)

    def shift(self, indices: Any, amounts: FloatArray, count: int) -> None:
        raise ValueError(NOT_SHAREABLE)

    def commit(self) -> None:
        staging = self.staging
        if staging.staged_count:
            if staging.is_isolated:
                self.commit_state(1 / staging.staged_count)
            self.scale_corrections(1.0 if staging.defers_visits else 1 / staging.staged_count)
            if staging.defers_visits:
                self.map_weights(commit_per_visit)
            elif staging.defers_scaling:
                self.map_weights(commit_scaled, staging.correction, staging.eps)
            else:
                self.step_on_corrections()
            self.discard_updates()

    def discard_updates(self) -> None:
        self.scale_corrections(0.0)
        self.staging.staged_count = 0
