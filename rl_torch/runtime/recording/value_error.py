"""Measures a run's value error, as long as the true values that it is measured against still hold."""

import math
from typing import TYPE_CHECKING, Any

from rl_torch.runtime.recording import diagnostics
from rl_torch.runtime.recording.reference_values import ReferenceValues, compute_reference_values, is_current
from rl_torch.runtime.result import Result

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction

CHANGED_NOTE = (
    "The true values changed during the run, with gamma, the policy or the environment. The value error "
    "curve ends where that was detected, and value_error is measured against the final true values."
)


class ValueErrorTracker:
    """`is_enabled` is `Logging.value_error`. Once the true values change, only the final error is given."""

    def __init__(self, interaction: Interaction, result: Result, is_enabled: bool | None) -> None:
        self.interaction, self.result, self.is_enabled = interaction, result, is_enabled
        self.reference: ReferenceValues | None = None
        self.is_initialized = False

    def state_dict(self) -> dict[str, Any]:
        return {"truth": self.reference, "has_sought_truth": self.is_initialized}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reference, self.is_initialized = state["truth"], state["has_sought_truth"]
        if self.reference and "fingerprint" not in self.reference:  # format 1, which cannot be verified
            self.reference, self.is_initialized = None, False

    def initialize_reference(self) -> None:
        if not self.is_initialized and self.is_enabled is not False:
            self.reference, self.is_initialized = self._compute_reference(), True

    def measure_point(self) -> dict[str, float]:
        if not (self.reference and self._verify_reference(self.reference, is_final=False)):
            return {}
        return {f"value_error/root_{self.reference['weighting']}": self._compute_error(self.reference)}

    def measure_final_error(self) -> None:
        reference = self.reference
        if reference and not self._verify_reference(reference, is_final=True):
            reference = self._compute_reference()
        if reference:
            self.result.value_error = self._compute_error(reference)

    def get_summary_fields(self) -> dict[str, Any]:
        """Value errors are comparable only between runs with the same `true_values_id`."""
        reference = self.reference
        return {"true_values_id": reference["id"] if reference and not reference["has_changed"] else None}

    def _compute_reference(self) -> ReferenceValues | None:
        try:
            return compute_reference_values(self.interaction, is_forced=bool(self.is_enabled))
        except ValueError as error:
            self.result.notes.append(f"The value error is not logged: {error}")
            return None

    def _verify_reference(self, reference: ReferenceValues, is_final: bool) -> bool:
        if not reference["has_changed"] and not is_current(reference, self.interaction, is_final):
            reference["has_changed"] = True
            self.result.notes.append(CHANGED_NOTE)
        return not reference["has_changed"]

    def _compute_error(self, reference: ReferenceValues) -> float:
        """The root of the weighted mean squared error."""
        estimates = diagnostics.compute_outputs(self.interaction.method, reference["rows"].numpy())
        errors = estimates - reference["values"].numpy()
        return math.sqrt((reference["weights"].numpy() * errors**2).sum())
