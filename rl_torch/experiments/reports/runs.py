"""Reads a metric from one run, and computes the run's curve and scores."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_torch.analysis.intervals import FloatArray
from rl_torch.core.transition import EPISODE
from rl_torch.experiments.config.parsing import Config
from rl_torch.experiments.reports.run_groups import get_time_limit
from rl_torch.experiments.run_directories import get_outcome, read_scalars
from rl_torch.runtime.recording.unfinished_episode import UnfinishedEpisode
from rl_torch.storage import run_directory

BIN_COUNT = 20  # the points of a curve: as many as the trials of a sweep log
Series = tuple[FloatArray, FloatArray]  # steps, and the values at them


class Metric(NamedTuple):
    name: str
    title: str
    sign: int  # 1 if higher is better, and -1 if lower is
    prefix: str | None  # of its TensorBoard tag. None means the returns of episodes.csv.

    def read_series(self, directory: Path) -> Series:
        if self.prefix is None:
            episodes = read_episodes(directory)
            return episodes["step"], episodes["return"]
        points = next((v for tag, v in read_scalars(directory).items() if tag.startswith(self.prefix)), {})
        return np.array(list(points), float), np.array(list(points.values()))


METRICS = {
    "value_error": Metric("value_error", "root value error", -1, "value_error/"),
    "return": Metric("return", "return per episode", 1, None),
    "reward_per_step": Metric("reward_per_step", "reward per step", 1, "charts/reward_per_step"),
}


class RunRecord:
    """A run that finished or diverged has a curve and scores. Any other is only counted."""

    def __init__(self, directory: Path, summary: dict[str, Any]) -> None:
        self.directory, self.summary, self.outcome = directory, summary, get_outcome(summary)
        self.steps: int = summary.get("steps", 0)
        self.has_impossible_estimates = bool(summary.get("impossible_estimates"))
        self.curve, self.scores = np.empty(0), dict[str, float]()
        self.value_range: tuple[float, ...] = ()  # of a finished run's curve and scores
        self.is_stuck = self.is_imputed = False

    def compute_scores(self, metric: Metric, edges: FloatArray, config: Config, is_episodic: bool) -> None:
        """A run that diverged or got stuck has no scores, and NaN in its curve from that step on.

        `is_episodic` is whether any run on this task has finished an episode.
        """
        series = metric.read_series(self.directory)
        if metric.name == "value_error" and has_changed_true_values(self.summary):
            series = np.empty(0), np.empty(0)
        if self.outcome == "diverged":
            self.curve = np.where(edges[1:] > self.steps, np.nan, compute_bin_means(series, edges))
            return
        valid_until = last_step = self.steps
        if last_step >= config.get("steps", np.inf) + config.get("env.num_envs", 1):
            last_step = int(config["steps"])  # this run was extended, and the other runs were not
        if metric.name != "value_error":  # a value error is valid however long the episodes are
            episodes = read_episodes(self.directory)
            unfinished = self._find_unfinished_episode(episodes, config)
            if self.summary.get("stuck") or (is_episodic and unfinished.is_stuck(episodes["return"])):
                valid_until -= unfinished.step_count
                self.is_stuck = valid_until < last_step
            if metric.name == "return" and is_episodic and unfinished.is_endless:
                series = np.append(series[0], self.steps), np.append(series[1], unfinished.total_reward)
        self.curve = compute_bin_means(series, edges)
        mean = compute_bin_means(series, np.linspace(0, last_step, BIN_COUNT + 1)).mean()
        [final] = compute_bin_means(series, np.array([int(0.9 * last_step), last_step]))
        if np.isfinite(values := np.array([*self.curve, mean, final])).all():
            self.value_range = values.min(), values.max()
            self.scores = {} if self.is_stuck else {"mean": float(mean), "final": float(final)}
        self.curve[edges[1:] > valid_until] = np.nan

    def _find_unfinished_episode(self, episodes: Any, config: Config) -> UnfinishedEpisode:
        if "total_reward" in self.summary:
            total_reward, has_limit = self.summary["total_reward"], self.summary["has_time_limit"]
        else:  # a summary of format 1
            steps, rewards = METRICS["reward_per_step"].read_series(self.directory)
            total_reward = float(np.diff(steps, prepend=0) @ rewards)
            has_limit = get_time_limit(config) not in (None, -1) or bool(episodes["truncated"].any())
        env_count: Any = self.summary.get("num_envs", config.get("env.num_envs", 1))
        reward = total_reward - float(episodes["return"].sum())
        return UnfinishedEpisode.from_lengths(episodes["length"], self.steps, reward, has_limit, env_count)


def read_episodes(directory: Path) -> Any:
    has_file = (directory / run_directory.EPISODES).exists()
    return run_directory.read_episodes(directory) if has_file else np.empty(0, EPISODE)


def compute_bin_means(series: Series, edges: FloatArray) -> FloatArray:
    """The mean of the values in each bin of steps (edges[i], edges[i + 1]].

    An empty bin takes the next value, which is that of the episode then in progress, or else the last.
    """
    steps, values = series
    if not len(values):
        return np.full(len(edges) - 1, np.nan)
    ends = np.searchsorted(steps, edges, "right")
    totals, counts = np.diff(np.concatenate([[0], np.cumsum(values)])[ends]), np.diff(ends)
    return np.where(counts > 0, totals / counts.clip(1), values[ends[1:].clip(max=len(values) - 1)])


def has_changed_true_values(summary: dict[str, Any]) -> bool:
    """Such a run's value error is not comparable. A summary of format 1 has no `true_values_id`."""
    return summary.get("value_error") is not None and summary.get("true_values_id", "") is None
