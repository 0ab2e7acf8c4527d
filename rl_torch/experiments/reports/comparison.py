"""The statistics of a report: scores, the ranking and warnings."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rl_torch.analysis.intervals import bootstrap_interval, bound_unseen_rate
from rl_torch.experiments.reports import comparability
from rl_torch.experiments.reports.charts import Curve
from rl_torch.experiments.reports.comparability import FIXED_POLICY_KINDS, Conditions
from rl_torch.experiments.reports.run_groups import RunGroup
from rl_torch.experiments.reports.runs import BIN_COUNT, METRICS, Metric, RunRecord, has_changed_true_values
from rl_torch.experiments.run_directories import get_outcome, is_complete
from rl_torch.experiments.sweeps.grid import are_numbers, format_label, format_value

SCORES = {"mean": "over the whole run", "final": "over the last tenth"}
MIN_RUNS = 10
# A best value at the edge of the grid needs no warning if the key has no valid values beyond it.
BOUNDS = {"method.lam": (0, 1), "method.gamma": (0, 1), "policy.epsilon": (0, 1), "method.n": (1, None)}


class Interval(NamedTuple):
    mean: float = np.nan
    low: float = np.nan
    high: float = np.nan


def compute_interval(samples: list[float]) -> Interval:
    return Interval(*map(float, bootstrap_interval(samples))) if samples else Interval()


class Entry:
    """One setting's row of the ranking. `counts` has each outcome, "stuck" and "impossible_estimates"."""

    def __init__(self, group: RunGroup, metric: Metric, is_episodic: bool) -> None:
        self.group, self.label = group, group.get_label()
        self.runs = {seed: RunRecord(group.runs[seed], summary) for seed, summary in group.summaries.items()}
        self.scored_runs = {seed: run for seed, run in self.runs.items() if is_complete(run.summary)}
        # Runs with a budget of episodes differ in steps. The curve ends with the shortest.
        lengths = [run.steps for run in self.scored_runs.values() if run.outcome == "finished"]
        self.edges = np.linspace(0, min(lengths, default=group.config.get("steps", 1)), BIN_COUNT + 1)
        self.counts = Counter(run.outcome for run in self.runs.values())
        for run in self.scored_runs.values():
            run.compute_scores(metric, self.edges, group.resolved_config, is_episodic)
            self.counts.update(stuck=run.is_stuck, impossible_estimates=run.has_impossible_estimates)
        # The largest plausible rate of an outcome that is in none of the scored runs.
        self.unseen_rate_bound = bound_unseen_rate(len(self.scored_runs)) if self.scored_runs else np.nan
        self.rank, self.difference, self.pair_count = 1, Interval(), 0

    def impute_scores(self, worst_value: float) -> None:
        """Dropping a diverged or stuck run would bias the mean, so it gets `worst_value`."""
        runs = self.scored_runs.values()
        for run in runs:
            run.curve[~np.isfinite(run.curve)] = worst_value
            if not run.scores:
                run.scores, run.is_imputed = dict.fromkeys(SCORES, worst_value), True
        self.intervals = {name: compute_interval([run.scores[name] for run in runs]) for name in SCORES}

    @functools.cached_property
    def curve(self) -> Curve:
        return Curve(self.label, self.edges[1:], [run.curve for run in self.scored_runs.values()] or np.nan)

    def compute_difference(self, best: Entry, score: str) -> None:
        seeds = [seed for seed in self.scored_runs if seed in best.scored_runs]
        differences = [self.runs[seed].scores[score] - best.runs[seed].scores[score] for seed in seeds]
        self.difference, self.pair_count = compute_interval(differences), len(seeds)


class Comparison:
    """Settings whose scores are comparable. `entries` is in grid order, and `ranking` has the best first.

    `conditions` distinguishes them from the other settings on the environment `env_id`.
    """

    def __init__(
        self, env_id: str, conditions: Conditions, groups: list[RunGroup], metric: Metric, score: str
    ) -> None:
        self.env_id, self.conditions, self.metric, self.score = env_id, conditions, metric, score
        self.score_title = f"{metric.title} {SCORES[score]}"
        self.condition_label = format_label(conditions) if conditions else ""
        self.title = f"{env_id} ({self.condition_label})" if conditions else env_id
        is_episodic = any(s.get("episodes") for group in groups for s in group.summaries.values())
        self.entries = [Entry(group, metric, is_episodic) for group in groups]
        self.counts = sum((entry.counts for entry in self.entries), Counter[str]())
        self.runs = [run for entry in self.entries for run in entry.scored_runs.values()]
        values = [value for run in self.runs for value in run.value_range]
        self.worst_value = float(min(values, key=lambda value: metric.sign * value, default=np.nan))
        self.has_scores = bool(values)
        for entry in self.entries:
            entry.impute_scores(self.worst_value)
        self.ranking = sorted(self.entries, key=self._get_sort_key)
        for rank, entry in enumerate(self.ranking[1:], 2):
            entry.rank = rank
            entry.compute_difference(self.ranking[0], score)
        self.axes = list({key: None for group in groups for key in group.axes})
        if conditions:
            first = groups[0].config
            self.axes = [key for key in self.axes if any(g.config.get(key) != first.get(key) for g in groups)]
        self.warnings = [*self._describe_outcomes(), *(self._describe_design() if values else ())]

    def _get_sort_key(self, entry: Entry) -> tuple[bool, bool, float, int]:
        """The mean of a setting with failed runs has survivorship bias, so it ranks after the others."""
        mean, counts = entry.intervals[self.score].mean, entry.counts
        is_unscored = bool(np.isnan(mean))
        cost = 0.0 if is_unscored else -self.metric.sign * mean
        return is_unscored, counts["failed"] > 0, cost, counts["diverged"] + counts["stuck"]

    def group_entries(self, key: str) -> dict[str, list[Entry]]:
        """The entries that differ only in `key`, by the label of their other values."""
        groups: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if key in entry.group.axes:
                groups.setdefault(entry.group.get_label(exclude=key), []).append(entry)
        return groups

    def _describe_outcomes(self) -> Iterator[str]:
        counts, of_runs = self.counts, f"of {sum(len(entry.runs) for entry in self.entries):,} runs"
        scoring = "There are no scores." if counts["finished"] else "None finished, so there are no scores."
        if self.has_scores:
            scoring = f"Each scores the worst value that a finished run showed, {self.worst_value:.4g}."
        if count := counts["diverged"]:
            yield f"{count:,} {of_runs} diverged. {scoring}"
        if count := counts["stuck"]:
            yield f"{count:,} {of_runs} are stuck in an endless episode. {scoring} Set env.max_episode_steps."
        if count := sum(run.is_imputed for run in self.runs) - counts["diverged"] - counts["stuck"]:
            yield f"{count:,} {of_runs} finished with no {self.metric.title}. {scoring}"
        if count := counts["impossible_estimates"]:
            detail = "far outside the range that their rewards allow. runs.csv marks them."
            yield f"{count:,} {of_runs} finished with impossible estimates, {detail}"
        if counts["failed"] or counts["unfinished"]:
            totals = f"{counts['failed']:,} {of_runs} failed and {counts['unfinished']:,} are unfinished."
            detail = "They have no score, and a setting with a failed run is ranked after those with none."
            yield f"{totals} {detail} Run the sweep again to finish them."

    def _describe_design(self) -> Iterator[str]:
        """Warns of too few runs, an uninformative metric, and a best value at the edge of the grid."""
        if (count := min(len(entry.scored_runs) for entry in self.entries if entry.scored_runs)) == 1:
            yield "A setting with one run has no interval."
        elif count < MIN_RUNS:
            yield f"With only {count} runs, an interval can miss rare outcomes. Use {MIN_RUNS} or more."
        is_policy_fixed = all(e.group.config.get("policy.kind") in FIXED_POLICY_KINDS for e in self.entries)
        if is_policy_fixed and self.metric.name != "value_error":
            yield "The policy is fixed, so rewards do not show what was learned. Set log.value_error=true."
        # A narrow grid is unfair to every named setting, so the best of each name is checked.
        best_by_name = {e.group.name: e.group for e in reversed(self.ranking) if e.counts["finished"]}
        for name, group in reversed(best_by_name.items()):
            for key in group.axes:
                values = [e.group.values[key] for e in self.group_entries(key)[group.get_label(exclude=key)]]
                best, is_ordered = group.values[key], len(values) > 1 and are_numbers(values)
                if is_ordered and best in (min(values), max(values)) and best not in BOUNDS.get(key, (0,)):
                    side = "smallest" if best == min(values) else "largest"
                    subject = f"The best {key}{name and ' of '}{name}, {format_value(best)},"
                    detail = "it is at the edge of the grid, and a better value may lie beyond."
                    yield f"{subject} is the {side} tried: {detail}"


def compare_groups(env_id: str, groups: list[RunGroup], metric: str | None, score: str) -> list[Comparison]:
    """One for each set of settings on `env_id` whose scores are comparable."""
    comparisons = []
    for task, members in comparability.partition_by_task(groups):
        name = metric or _choose_metric(members)
        subsets: comparability.Partition = [({}, members)]
        if name == "value_error":
            subsets = comparability.partition_by_true_values(members)
        comparisons += [Comparison(env_id, task | c, subset, METRICS[name], score) for c, subset in subsets]
    finished = [run for comparison in comparisons for run in comparison.runs if run.outcome == "finished"]
    if finished and not any(comparison.has_scores for comparison in comparisons):
        hint = " Sweep with log.value_error=true." if metric == "value_error" else ""
        if metric == "value_error" and any(has_changed_true_values(run.summary) for run in finished):
            hint = " Their true values changed during the runs, so the errors are not comparable."
        raise ValueError(f"No run on {env_id} recorded the {comparisons[0].metric.title}.{hint}")
    return comparisons


def _choose_metric(groups: list[RunGroup]) -> str:
    finished = [s for group in groups for s in group.scored_summaries if get_outcome(s) == "finished"]
    if finished and not any(s.get("value_error") is None or has_changed_true_values(s) for s in finished):
        return "value_error"
    return "return" if not finished or any(s.get("episodes") for s in finished) else "reward_per_step"
