"""The private APIs of Gymnasium that this package uses."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

get_elapsed_steps: Callable[[TimeLimit[Any, Any]], int] = attrgetter("_elapsed_steps")  # None before a reset
get_max_episode_steps: Callable[[TimeLimit[Any, Any]], int] = attrgetter("_max_episode_steps")
# The live mask of the sub-environments that the next step resets.
get_autoreset_mask: Callable[[SyncVectorEnv], NDArray[Any]] = attrgetter("_autoreset_envs")

# Names of instance attributes.
GENERATOR_ATTRIBUTE, SEED_ATTRIBUTE = "_np_random", "_np_random_seed"
UPDATE_STATISTICS_ATTRIBUTE = "_update_running_mean"  # of NormalizeObservation and NormalizeReward
METADATA_ATTRIBUTES = {"_metadata", "_ezpickle_args", "_ezpickle_kwargs"}
WRAPPER_SPEC_ATTRIBUTES = {"_cached_spec", "_saved_kwargs"}
ENV_CHECKER_ATTRIBUTES = {"_previous_data"}


def set_elapsed_steps(wrapper: Any, step_count: int) -> None:
    wrapper._elapsed_steps = step_count


def has_been_reset(layer: Any) -> bool:
    """Whether `layer`, an environment or one wrapper, has a seeded generator or has recorded a reset."""
    return bool(vars(layer).get(GENERATOR_ATTRIBUTE) or vars(layer).get("_has_reset"))


@contextlib.contextmanager
def copy_final_observations(env: SyncVectorEnv) -> Iterator[None]:
    """`env` keeps `final_obs` by reference, so a same-step reset that reuses the array would overwrite it."""
    add_info = env._add_info

    def add_copied_info(infos: dict[str, Any], info: dict[str, Any], env_index: int) -> dict[str, Any]:
        if "final_obs" in info:
            info = info | {"final_obs": copy.deepcopy(info["final_obs"])}
        return add_info(infos, info, env_index)

    vars(env)["_add_info"] = add_copied_info
    try:
        yield
    finally:
        del vars(env)["_add_info"]
