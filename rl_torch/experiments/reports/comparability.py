"""Partitions the settings on one environment into sets whose scores measure the same quantity."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from rl_torch.experiments.reports.run_groups import RunGroup, get_time_limit
from rl_torch.experiments.reports.runs import read_episodes

Conditions = dict[str, Any]  # what must be equal for two scores to be comparable, by config key
Partition = list[tuple[Conditions, list[RunGroup]]]  # each subset, with the conditions that distinguish it
Selector = Callable[[RunGroup], Conditions]

BUDGET_KEYS = ("steps", "episodes")
FIXED_POLICY_KINDS = ("uniform", "fixed")
TRUE_VALUES_ID = "true_values_id"


def partition_by_task(groups: list[RunGroup]) -> Partition:
    """By the environment's arguments, time limit, wrappers and source, and by the length of the runs."""
    has_descriptions = all("task" in group.scored_summaries[0] for group in groups if group.scored_summaries)
    has_sources = all(group.env_source is not None for group in groups)

    def get_conditions(group: RunGroup) -> Conditions:
        if has_descriptions and group.scored_summaries:
            conditions = _flatten_task(group.scored_summaries[0]["task"])
        else:
            conditions = _select_task_keys(group.resolved_config)
        if has_sources:
            conditions["env source"] = group.env_source
        if not group.has_config:
            return conditions | _infer_budget(group, groups)
        return conditions | _select_keys(group.resolved_config, BUDGET_KEYS)

    def get_explicit(group: RunGroup) -> Conditions:
        return _select_task_keys(group.config) | _select_keys(group.config, BUDGET_KEYS)

    return _partition_groups(groups, get_conditions, get_explicit)


def partition_by_true_values(groups: list[RunGroup]) -> Partition:
    """By all that defines the true values, and the weighting of the errors."""
    has_configs = all(group.has_config for group in groups)

    def get_conditions(group: RunGroup) -> Conditions:
        if has_configs:
            return _select_true_value_keys(group.resolved_config)
        ids = [summary.get(TRUE_VALUES_ID) for summary in group.scored_summaries]
        return {TRUE_VALUES_ID: next(filter(None, ids), f"unknown for {group.get_label()}")}

    return _partition_groups(groups, get_conditions, lambda group: _select_true_value_keys(group.config))


def _partition_groups(groups: list[RunGroup], get_conditions: Selector, get_explicit: Selector) -> Partition:
    """A setting with no scored run has no resolved defaults, so it joins one that was configured equally."""
    scored = [group for group in reversed(groups) if group.has_config and group.scored_summaries]
    resolved = {_serialize_conditions(get_explicit(group)): get_conditions(group) for group in scored}
    parts: dict[str, tuple[Conditions, list[RunGroup]]] = {}
    for group in groups:
        conditions = get_conditions(group)
        if not group.scored_summaries:
            conditions = resolved.get(_serialize_conditions(get_explicit(group)), conditions)
        parts.setdefault(_serialize_conditions(conditions), (conditions, []))[1].append(group)
    tables = [conditions for conditions, _ in parts.values()]
    keys = {key: None for table in tables for key in table if any(t.get(key) != table[key] for t in tables)}
    return [({key: table.get(key, "not set") for key in keys}, subset) for table, subset in parts.values()]


def _serialize_conditions(conditions: Conditions) -> str:
    """1 and 1.0 are the same value."""
    return json.dumps(json.loads(json.dumps(conditions, default=str), parse_int=float), sort_keys=True)


def _select_keys(config: dict[str, Any], prefixes: Iterable[str]) -> Conditions:
    dotted_prefixes = tuple(f"{prefix}." for prefix in prefixes)
    return {key: value for key, value in config.items() if f"{key}.".startswith(dotted_prefixes)}


def _select_task_keys(config: dict[str, Any]) -> Conditions:
    conditions = _select_keys(config, ["env.kwargs"]) | {"env.max_episode_steps": get_time_limit(config)}
    conditions.pop("env.kwargs.render_mode", None)
    return conditions


def _select_true_value_keys(config: dict[str, Any]) -> Conditions:
    prefixes = ["method.gamma", "head.action_values", "target_policy"]
    is_off_policy = bool(_select_keys(config, ["target_policy"]))
    if not is_off_policy or config.get("policy.kind") in FIXED_POLICY_KINDS:
        prefixes.append("policy")  # under any other behaviour policy, the weighting is uniform
    return _select_keys(config, prefixes)


def _flatten_task(task: dict[str, Any]) -> Conditions:
    conditions = {f"env.kwargs.{key}": value for key, value in task["kwargs"].items()}
    conditions["env.max_episode_steps"] = task["max_episode_steps"] or -1
    return conditions | {"env class": task["class"], "env wrappers": task["wrappers"]}


def _infer_budget(group: RunGroup, groups: list[RunGroup]) -> Conditions:
    """A run from `rl.train` does not record whether `steps` or `episodes` ended it."""
    [(seed, summary)] = group.summaries.items()
    finished = [(g, s) for g in groups for s in g.summaries.values() if s["status"] == "finished"]
    if summary["status"] != "finished":  # it ended early, so it joins the runs that did not
        if not finished:
            return {}
        if (other := finished[0][0]).has_config:
            return _select_keys(other.resolved_config, BUDGET_KEYS)
        return _infer_budget(other, groups)
    end_steps = read_episodes(group.runs[seed])["step"]
    ends_with_episode = len(end_steps) > 0 and end_steps[-1] == summary["steps"]
    if ends_with_episode and not any(g is not group and s["steps"] == summary["steps"] for g, s in finished):
        return {"episodes": summary["episodes"]}
    return {"steps": summary["steps"]}
