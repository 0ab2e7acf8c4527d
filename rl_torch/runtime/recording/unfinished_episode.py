"""Classifies the episode in progress at the end of a run. It imports no torch, since reports use it too."""

from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

MIN_STUCK_STEPS = 100
MIN_STUCK_STEPS_WITHOUT_OUTLIER = 1000
OUTLIER_FACTOR, RECENT_EPISODE_COUNT = 10, 100


@dataclass(frozen=True)
class UnfinishedEpisode:
    """The steps and rewards that are in no finished episode, summed over `num_envs` environments.

    `is_endless` means that the task has no time limit, and that the episode is far longer than the recent
    ones or spans the last tenth of the run. Only an episodic task can make that a failure.
    """

    step_count: int
    total_reward: float
    is_endless: bool

    @classmethod
    def from_lengths(
        cls, lengths: NDArray[Any], run_steps: int, total_reward: float, has_time_limit: bool, num_envs: int
    ) -> Self:
        """`lengths` are those of the finished episodes, and `total_reward` is the unfinished episode's."""
        step_count = run_steps - int(lengths.sum())
        steps_per_env = step_count / num_envs
        longest_recent = lengths[-RECENT_EPISODE_COUNT:].max(initial=0)
        is_outlier = steps_per_env >= max(MIN_STUCK_STEPS, OUTLIER_FACTOR * longest_recent)
        spans_last_tenth = step_count >= run_steps / 10 and steps_per_env >= MIN_STUCK_STEPS_WITHOUT_OUTLIER
        return cls(step_count, total_reward, not has_time_limit and bool(is_outlier or spans_last_tenth))

    def is_stuck(self, returns: NDArray[Any]) -> bool:
        """An endless episode with a higher return than the finished ones, as in balancing, is a success."""
        return self.is_endless and self.total_reward <= float(returns[-RECENT_EPISODE_COUNT:].max(initial=0))
