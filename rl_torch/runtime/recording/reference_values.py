"""The true values that a prediction run measures its value error against."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypedDict

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from rl_torch.analysis import exact
from rl_torch.analysis.exact.chain import Chain
from rl_torch.analysis.rollouts import record_trajectory, sample_values
from rl_torch.core import randomness, spaces
from rl_torch.core.digest import compute_digest
from rl_torch.core.structs import FloatArray
from rl_torch.envs.compiled.selection import get_layers
from rl_torch.envs.table import TRANSPARENT_WRAPPERS, TabularEnv, TransitionTable
from rl_torch.policies import FixedPolicy, Policy, Uniform

if TYPE_CHECKING:
    from rl_torch.runtime.interaction import Interaction

COPYABLE_PACKAGES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
ROLLOUT_COUNT, SAMPLED_STEPS = 8, 50_000
PROBE_STATE_COUNT, PROBE_STEP_COUNT = 512, 64
MAX_OUTCOME_COUNT = 2**22  # of a table; solving takes up to 500 bytes for each
NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
SAMPLED = "sampled_on_policy"


class ReferenceValues(TypedDict):
    """Flat observations, with a row of values and a row of weights for each.

    `fingerprint` has a digest for each input of the computation, and `id` identifies its result.
    """

    weighting: str
    rows: torch.Tensor
    values: torch.Tensor
    weights: torch.Tensor
    id: str
    fingerprint: dict[str, str]
    has_changed: bool


def compute_reference_values(interaction: Interaction, is_forced: bool) -> ReferenceValues | None:
    """None unless the run evaluates a fixed policy. Raises ValueError where the values are unavailable."""
    policy, inner, method = _get_evaluated_policy(interaction), interaction.env.unwrapped, interaction.method
    is_fixed = type(policy) in (Uniform, FixedPolicy) or not isinstance(policy, Policy)
    if not is_fixed or method.bootstrap == "max" or hasattr(method, "average_reward"):
        return None
    is_tabular = isinstance(inner, TabularEnv) or hasattr(inner, "P")  # TabularEnv builds P on first access
    is_copyable = is_forced or is_tabular or type(inner).__module__.startswith(COPYABLE_PACKAGES)
    if not (isinstance(inner, gym.Env) and is_copyable):
        return None
    if method.overrides("reward"):
        name = type(method).__name__
        raise ValueError(f"{name} overrides reward, so it does not learn the environment's values.")
    for layer in get_layers(interaction.env):
        if isinstance(layer, NORMALIZERS) and layer.update_running_mean:
            raise ValueError(f"the statistics of {type(layer).__name__} move, and the true values with them.")
    try:
        with _isolate_policy(interaction, is_reseeded=False) as policy_copy:
            reference = _solve_or_sample(interaction, policy_copy)
        reference["fingerprint"] = _compute_fingerprint(reference, interaction, is_complete=True)
    except ValueError:
        raise
    except Exception as error:  # the user's function may reject states that the run never visits
        raise ValueError(f"computing the true values raised {type(error).__name__}: {error}") from error
    return reference


def is_current(reference: ReferenceValues, interaction: Interaction, is_complete: bool) -> bool:
    """Whether `reference` still holds. Unless `is_complete`, the checks that would slow a run are skipped."""
    try:
        fingerprint = _compute_fingerprint(reference, interaction, is_complete)
    except Exception:  # it did not raise when `reference` was computed, so something has changed
        return False
    return fingerprint.items() <= reference["fingerprint"].items()


def _get_evaluated_policy(interaction: Interaction) -> Any:
    return interaction.policy if interaction.target_policy is None else interaction.target_policy


@contextlib.contextmanager
def _isolate_policy(interaction: Interaction, is_reseeded: bool = True) -> Iterator[Any]:
    """Yields a copy of the evaluated policy, whose calls do not affect the run.

    With `is_reseeded`, a stochastic policy that has not changed makes the same choices each time.
    """
    policy = _get_evaluated_policy(interaction)
    generators = interaction.get_action_generators()
    states = randomness.get_generator_states(generators)  # a copied function still uses its module's
    try:
        content = cloudpickle.dumps(None if type(policy) is Uniform else policy)
        policy = (unpickler := pickle.Unpickler(io.BytesIO(content))).load()
    except (TypeError, RuntimeError, pickle.PickleError) as error:
        raise ValueError(f"the policy cannot be copied ({error}).") from None
    try:
        with randomness.seed_global_generators(interaction.seed):
            for part in (*generators.values(), *unpickler.memo.copy().values()) if is_reseeded else ():
                if isinstance(part, randomness.Generator | gym.Space):
                    randomness.seed_generator(part, 0)
            yield policy
    finally:
        randomness.set_generator_states(generators, states)


def _compute_fingerprint(
    reference: ReferenceValues, interaction: Interaction, is_complete: bool
) -> dict[str, str]:
    method, policies = interaction.method, (interaction.policy, interaction.target_policy)
    tables = [policy.rows for policy in policies if isinstance(policy, FixedPolicy)]
    fingerprint = {"settings": compute_digest(method.gamma, method.bootstrap == "max", *tables)}
    is_function = not isinstance(_get_evaluated_policy(interaction), Policy)
    if reference["weighting"] == SAMPLED:
        *wrappers, _ = get_layers(interaction.env)
        if is_complete or is_function or any(type(layer) not in TRANSPARENT_WRAPPERS for layer in wrappers):
            with _isolate_policy(interaction) as policy:
                steps = record_trajectory(interaction.env, policy, PROBE_STEP_COUNT)
            observations = (spaces.Layout(obs).flat for obs, _ in steps)
            fingerprint["trajectory"] = compute_digest(*observations, [reward for _, reward in steps])
        return fingerprint
    if is_function:
        states = np.argsort(-reference["weights"].numpy().sum(axis=1), kind="stable").tolist()
        with _isolate_policy(interaction) as policy:
            actions = [int(policy(s)) for s in (states if is_complete else states[:PROBE_STATE_COUNT])]
        fingerprint["frequent_actions"] = compute_digest(actions[:PROBE_STATE_COUNT])
        if is_complete:
            fingerprint["other_actions"] = compute_digest(actions[PROBE_STATE_COUNT:])
    if is_complete:
        fingerprint["table"] = TransitionTable.of(interaction.env).compute_digest()
    return fingerprint


def _solve_or_sample(interaction: Interaction, policy: Any) -> ReferenceValues:
    try:
        table = TransitionTable.of(interaction.env)
        policy = exact.policy_table(table, policy)
    except ValueError, LookupError:  # a function may be defined only on the states that it visits
        if interaction.control:
            raise
        return _sample_reference(interaction, policy)
    if (count := len(table.probability)) > MAX_OUTCOME_COUNT:
        limit = MAX_OUTCOME_COUNT
        raise ValueError(f"the transition table has {count:,} outcomes, and the limit is {limit:,}.")
    compute_values = exact.action_values if interaction.control else exact.state_values
    rows = np.arange(float(table.n_states))[:, None]
    values = compute_values(table, policy, interaction.method.gamma)
    compute_weights = exact.state_action_distribution if interaction.control else exact.state_distribution
    if interaction.target_policy is None:
        return _create_reference("on_policy", rows, values, compute_weights(table, policy))
    behaviour: Any = interaction.policy
    if type(behaviour) in (Uniform, FixedPolicy):  # another may change as it learns
        return _create_reference("behaviour_policy", rows, values, compute_weights(table, behaviour))
    # This excludes what no method can learn: unreachable and terminal states, and masked actions.
    weights = Chain(table, None).compute_pair_weights("uniform")
    weights = (weights if interaction.control else weights.sum(axis=1)) * np.isfinite(values)
    return _create_reference("uniform", rows, values, weights / weights.sum())


def _sample_reference(interaction: Interaction, policy: Any) -> ReferenceValues:
    env, gamma, seed = interaction.env, interaction.method.gamma, interaction.seed
    sampled = sample_values(env, policy, gamma, rollouts=ROLLOUT_COUNT, max_steps=SAMPLED_STEPS, seed=seed)
    rows = np.array([spaces.Layout(obs).flat for obs in sampled.observations])
    reference = _create_reference(SAMPLED, rows, sampled.values, np.full(len(rows), 1 / len(rows)))
    # The samples differ by seed, so the id is that of the quantity that they estimate.
    definition = policy if hasattr(policy, "__qualname__") else type(policy)
    name = f"{definition.__module__}:{definition.__qualname__}"
    reference["id"] = compute_digest(gamma, name, getattr(policy, "rows", 0))
    return reference


def _create_reference(weighting: str, *arrays: FloatArray) -> ReferenceValues:
    """`arrays` are the rows, the values and the weights."""
    rows, values, weights = (torch.tensor(np.nan_to_num(array)).reshape(len(array), -1) for array in arrays)
    digest = compute_digest(*(t.numpy().round(9).astype(np.float32) + 0.0 for t in (values, weights)))
    tensors: Any = {"rows": rows, "values": values, "weights": weights}
    return tensors | {"weighting": weighting, "id": digest, "fingerprint": {}, "has_changed": False}
