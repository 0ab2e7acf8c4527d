"""A method's `state_dict`."""

import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rl_torch.core import structs
from rl_torch.core.snapshot.attributes import get_own_attributes, load_attributes, save_attributes
from rl_torch.methods.instances import find_episode_attributes
from rl_torch.methods.state_migration import migrate_format_1

if TYPE_CHECKING:
    from rl_torch.methods.base import Method

# Beside these, each head is saved under its name. "helpers" has the first set again for each further head.
KEYS = {"optimizer", "optimizer_class", "optimizer_rows", "traces", "deferred", "remainders"}
KEYS |= {"method_class", "helpers", "divergence_detector", "parts", "instances", "attributes"}


def get_external_objects(method: Method) -> dict[str, Any]:
    """By name, what a state holds apart from the user's attributes, which may refer to it."""
    objects: dict[str, Any] = {"method": method}
    for estimator in method.backend_selector.estimators.values():
        objects |= dict(estimator.head.named_modules(prefix=estimator.name))
        objects |= dict(estimator.head.named_parameters(prefix=estimator.name))
        objects[f"{estimator.name} optimizer"] = estimator.optimizer
    return objects


def _get_attribute_owners(method: Method) -> dict[str, Any]:
    return {"method": method} | {name: e.optimizer for name, e in method.backend_selector.estimators.items()}


def _save_attributes(method: Method) -> dict[str, Any]:
    owners, objects = _get_attribute_owners(method).items(), get_external_objects(method)
    return {name: save_attributes(owner, objects) for name, owner in owners if get_own_attributes(owner)}


def _load_attributes(method: Method, saved: dict[str, Any]) -> None:
    for name, attributes in saved.items():
        load_attributes(_get_attribute_owners(method)[name], attributes, get_external_objects(method))


def _get_parts(method: Method) -> dict[str, structs.Struct]:
    values = {name: getattr(method, name) for name in method._per_instance_names}
    return {"rule": method} | {k: v for k, v in values.items() if isinstance(v, structs.Struct)}


def _save_parts(method: Method) -> dict[str, Any]:
    omitted, parts = {"rule": get_own_attributes(method)}, _get_parts(method)
    return {name: structs.get_state(part, omitted.get(name, ())) for name, part in parts.items()}


def _save_value(value: Any) -> Any:
    if isinstance(value, structs.Struct):
        return structs.get_state(value)
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _save_row(method: Method, row: dict[str, Any]) -> dict[str, Any]:
    user_values = SimpleNamespace(**{k: v for k, v in row.items() if k not in method._per_instance_names})
    saved = {name: _save_value(row[name]) for name in method._per_instance_names}
    return saved | {"attributes": save_attributes(user_values, get_external_objects(method))}


def _load_row(method: Method, saved: dict[str, Any], user_names: list[str]) -> dict[str, Any]:
    # Format 1 has the user's values among the rule's.
    initial_values = {name: saved.get(name, getattr(method, name)) for name in user_names}
    initial_values |= {k: v.numpy() for k, v in initial_values.items() if k in saved and torch.is_tensor(v)}
    user_values = SimpleNamespace(**copy.deepcopy(initial_values, {id(method): method}))
    load_attributes(user_values, saved["attributes"], get_external_objects(method))
    row = vars(user_values)
    for name in method._per_instance_names:
        if isinstance(value := saved[name], dict):
            row[name] = type(getattr(method, name))()
            structs.set_state(row[name], value)
        else:
            row[name] = value.numpy().copy() if isinstance(value, torch.Tensor) else value
    return row


def save_state(method: Method) -> dict[str, Any]:
    method.backend_selector.store_state()
    estimators, instances = method.backend_selector.estimators, method.instances
    saved = {attribute: estimator.state_dict() for attribute, estimator in estimators.items()}
    heads = {estimator.name: saved[attribute].pop("head") for attribute, estimator in estimators.items()}
    rows = [_save_row(method, row) for row in instances.rows[1:]]
    return {
        **heads,
        **saved.pop("ops"),
        "method_class": type(method).__name__,
        "helpers": saved,
        "divergence_detector": structs.get_state(method.main_estimator.divergence_detector),
        "parts": _save_parts(method),
        "instances": {"is_resetting": list(instances.is_resetting), "rows": rows},
        "attributes": _save_attributes(method),
    }


def _check_keys(path: str, actual: Any, expected: Any) -> None:
    if differences := set(actual) ^ set(expected):
        key = min(differences)
        raise ValueError(f"{path} {'has the unknown key' if key in actual else 'lacks the key'} {key!r}.")


def load_state(method: Method, state: dict[str, Any]) -> None:
    if (saved_class := state.get("method_class", "no method")) != type(method).__name__:
        raise ValueError(f"This is the state of {saved_class}, not of {type(method).__name__}.")
    selector, parts = method.backend_selector, _save_parts(method)
    estimators = selector.estimators
    if is_format_1 := "watchdog" in state:
        state = migrate_format_1(state, parts, {name: e.name for name, e in estimators.items()})
    keys = KEYS | {estimator.name for estimator in estimators.values()}
    # A subclass may add keys of its own, and format 1 has the user's numbers among the rule's.
    _check_keys("The state", state.keys() & keys if method.overrides("state_dict") else state, keys)
    _check_keys("state['helpers']", state["helpers"], estimators.keys() - {"ops"})
    _check_keys("state['parts']", state["parts"], parts)
    for name, part in parts.items():
        saved_keys = state["parts"][name].keys()
        saved_keys = saved_keys & part if is_format_1 and name == "rule" else saved_keys
        _check_keys(f"state['parts'][{name!r}]", saved_keys, part)
    saved = {"ops": state, **state["helpers"]}
    saved = {name: saved[name] | {"head": state[estimator.name]} for name, estimator in estimators.items()}
    for name, estimator in estimators.items():
        estimator.check_state(saved[name])

    selector.discard_backend()
    previous_attributes = _save_attributes(method)
    try:
        _load_attributes(method, state["attributes"])
    except ValueError:
        _load_attributes(method, previous_attributes)
        raise
    sizes = len(method.current_transition.obs), len(method.current_transition.mask)
    for name, part in _get_parts(method).items():
        structs.set_state(part, state["parts"][name])
    if sizes != (len(method.current_transition.obs), len(method.current_transition.mask)):
        method._forget_inputs()
    _load_instances(method, state["instances"])
    for name, estimator in estimators.items():
        estimator.load_state_dict(saved[name])
    structs.set_state(method.main_estimator.divergence_detector, state["divergence_detector"])


def _load_instances(method: Method, saved: dict[str, Any]) -> None:
    user_names = find_episode_attributes(method) if saved["rows"] else []
    rows = [_load_row(method, row, user_names) for row in saved["rows"]]
    first_row = dict.fromkeys(rows[0] if rows else method._per_instance_names)
    method.instances.set_rows([first_row, *rows] if saved["is_resetting"] else [])
    method.instances.is_resetting = list(saved["is_resetting"])
