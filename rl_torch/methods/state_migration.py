"""Migrates a method's `state_dict` of format 1."""

from typing import Any

import torch

from rl_torch.methods.window import DISCOUNT

DETECTOR_NAMES = {"start": "initial_magnitude", "explained": "return_bound", "culprit": "invalid_value"}
FIELD_NAMES = {
    "wants_values": "needs_values",
    "shares": "next_value_derivatives",
    "n_live": "live_count",
    "seen": "hash_table",
}
WORKING_NAMES = {"updates", "gradient_size", "squared_error"}
SETTING_NAMES = {"gamma", "lam", "n", "beta", "average_reward", "bootstrap", "trace", "first_visit"}


def _rename_keys(state: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in state.items()}


def migrate_transition(state: dict[str, Any]) -> dict[str, Any]:
    return _rename_keys(state, FIELD_NAMES) | {"discount": 1.0, "previous_discount": 1.0}


def _migrate_parts(parts: dict[str, Any], current_parts: dict[str, Any]) -> dict[str, Any]:
    parts = _rename_keys(parts, {"now": "current_transition"})
    for name, part in parts.items():  # a user's attribute may have the old name of a field
        new_names = {old: new for old, new in FIELD_NAMES.items() if new in current_parts.get(name, ())}
        parts[name] = _rename_keys(part, new_names)
    if window := parts.get("window"):  # whose rows lack the two discounts
        rows, window["is_repeat"] = window["rows"], torch.zeros_like(window["is_repeat"])
        window["rows"] = torch.cat([rows[:, :DISCOUNT], rows.new_ones(len(rows), 2), rows[:, DISCOUNT:]], 1)
    return parts | {"current_transition": migrate_transition(parts["current_transition"])}


def migrate_format_1(
    state: dict[str, Any], current_parts: dict[str, Any], head_names: dict[str, str]
) -> dict[str, Any]:
    """`current_parts` are the receiving method's, and `head_names` has the key of each attribute's head."""
    state = dict(state)
    added: dict[str, Any] = {"remainders": {}, "optimizer_rows": []}
    helpers = {name: added | helper for name, helper in state["helpers"].items()}
    state |= {head_names[name]: helper.pop("head") for name, helper in helpers.items() if name in head_names}
    state |= added | {"helpers": helpers, "attributes": {}, "instances": {"is_resetting": [], "rows": []}}
    state["divergence_detector"] = _rename_keys(state.pop("watchdog"), DETECTOR_NAMES)
    if vector := state.pop("vector"):
        _migrate_vector(state, vector, current_parts)
    else:
        state["parts"] = _migrate_parts(state["parts"], current_parts)
    return state


def _migrate_vector(state: dict[str, Any], vector: dict[str, Any], current_parts: dict[str, Any]) -> None:
    """It has a copy of all parts for each environment, and then of the optimizer's numbers."""
    count, names, records = len(vector["resetting"]), list(state["parts"]), iter(vector["records"])
    copies = ({name: next(records) for name in names} for _ in range(count))
    first, *others = (_migrate_parts(parts, current_parts) for parts in copies)
    # The copies' settings may be out of date.
    settings = {name: state["parts"]["rule"][name] for name in first["rule"].keys() & SETTING_NAMES}
    state["parts"] = first | {"rule": first["rule"] | settings}
    rows = [parts["rule"] | parts | {"attributes": None} for parts in others]
    state["instances"] = {"is_resetting": vector["resetting"], "rows": rows}
    if numbers := list(records):
        working = {name: numbers[0][name] for name in numbers[0].keys() & WORKING_NAMES}
        state["optimizer"] = state["optimizer"] | {"numbers": state["optimizer"]["numbers"] | working}
        state["optimizer_rows"] = numbers[1:]
    for name, estimator_state in {"ops": state, **state["helpers"]}.items():
        traces = vector["traces"][name]
        estimator_state["traces"] = {key: z if count > 1 else z[0] for key, z in traces.items()}
