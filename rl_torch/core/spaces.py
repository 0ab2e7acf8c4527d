"""Observations of any Gymnasium space, as flat vectors and back.

The parts of a Tuple are concatenated in order, and those of a Dict in the order of their sorted keys.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from rl_torch.core.arguments import convert_to_numpy
from rl_torch.core.structs import FloatArray

UNBOUNDED = 1e30  # a Box that spans all of float32 has finite bounds
ARRAY_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def _format_path(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _as_array(part: Any, path: tuple[Any, ...]) -> NDArray[Any]:
    if isinstance(part, torch.Tensor):
        return convert_to_numpy(part)
    array = np.asarray(part)
    if array.dtype.kind not in "biuf":
        remedy = f" in obs{_format_path(path)}. Remove it with FilterObservation, or encode it"
        raise ValueError(f"An observation must be made of numbers, got {part!r}{remedy if path else ''}.")
    return array


def _sort_keys(keys: Iterable[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:  # keys of several types, such as int and str
        return sorted(keys, key=lambda key: (isinstance(key, str), str(key)))


def _parse_structure(obs: Any, arrays: list[NDArray[Any]], path: tuple[Any, ...] = ()) -> Any:
    """The nesting of `obs`, with a Part at each leaf. The leaves are appended to `arrays`."""
    if isinstance(obs, Mapping):
        return {key: _parse_structure(obs[key], arrays, (*path, key)) for key in _sort_keys(obs)}
    if isinstance(obs, tuple) and not all(np.isscalar(x) or getattr(x, "ndim", None) == 0 for x in obs):
        return [_parse_structure(part, arrays, (*path, index)) for index, part in enumerate(obs)]
    arrays.append(_as_array(obs, path))
    return Part(arrays[-1].shape, arrays[-1].dtype.name)


def _find_parts(structure: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Part]]:
    """Each leaf of `structure`, after the Dict keys that lead to it."""
    if isinstance(structure, Part):
        yield path, structure
    elif isinstance(structure, dict):
        for key, child in structure.items():
            yield from _find_parts(child, (*path, key))
    else:
        for child in structure:
            yield from _find_parts(child, path)


class Layout:
    """The nesting, shapes and types of an observation."""

    def __init__(self, obs: Any) -> None:
        arrays: list[NDArray[Any]] = []
        self.structure = _parse_structure(obs, arrays)
        if not arrays:
            raise ValueError(f"An observation must be made of numbers, got {obs!r}.")
        self.size = sum(array.size for array in arrays)
        self.is_discrete = all(array.dtype.kind != "f" for array in arrays)
        self.is_nested = not isinstance(self.structure, Part)
        self.shape = (self.size,) if self.is_nested else arrays[0].shape
        self.key_paths = [path for path, _ in _find_parts(self.structure)]
        self.shapes = [array.shape for array in arrays]
        self.is_float = np.concatenate([np.full(array.size, array.dtype.kind == "f") for array in arrays])
        self.flat = np.concatenate([array.ravel() for array in arrays], dtype=np.float64)

    def has_same_shape(self, other: Layout) -> bool:
        return other.shapes == self.shapes and other.key_paths == self.key_paths

    def describe_shape(self) -> str:
        parts = [(_format_path(path), part.shape) for path, part in _find_parts(self.structure)]
        return ", ".join(f"{path}: {shape}" if path else str(shape) for path, shape in parts)

    def accepts_layout(self, other: Layout) -> bool:
        """Whether observations with the layout `other` convert to this one without loss."""
        return self.has_same_shape(other) and not (other.is_float > self.is_float).any()

    def unflatten(self, batch: FloatArray, convert: Callable[[FloatArray, Part], Any]) -> Any:
        """Rows of flat observations in their nesting, with `convert` applied to each batched leaf."""
        start = 0

        def unflatten_node(node: Any) -> Any:
            nonlocal start
            if isinstance(node, dict):
                return {key: unflatten_node(child) for key, child in node.items()}
            if isinstance(node, list):
                return tuple(map(unflatten_node, node))
            start += (size := math.prod(node.shape))
            return convert(batch[:, start - size : start].reshape(len(batch), *node.shape), node)

        return unflatten_node(self.structure)

    def restore_observation(self, flat: FloatArray) -> Any:
        """One observation, in its own nesting and types."""
        return self.unflatten(flat[None], lambda batch, part: batch.astype(part.dtype)[0])


def get_action_mask(obs: Any, info: Mapping[str, Any] | None) -> Any:
    """The mask that an environment reports in `info`, or else in a Dict observation, or None."""
    mask = info.get("action_mask") if info else None
    return obs.get("action_mask") if mask is None and isinstance(obs, Mapping) else mask


class Bounds(NamedTuple):
    """The range of each number in a space's flat observation."""

    low: FloatArray
    high: FloatArray
    is_discrete: NDArray[np.bool_]

    @property
    def counts(self) -> list[int]:
        return [int(count) for count in self.high - self.low + 1]

    @property
    def unbounded(self) -> list[int]:
        return np.flatnonzero((self.low < -UNBOUNDED) | (self.high > UNBOUNDED)).tolist()


def _find_leaf_spaces(space: gym.Space[Any], path: tuple[Any, ...] = ()) -> Iterator[gym.Space[Any]]:
    """The array spaces within `space`, in flat order. `path` leads to `space` from the whole observation."""
    if isinstance(space, gym.spaces.Dict):
        for key in _sort_keys(space.spaces):
            yield from _find_leaf_spaces(space[key], (*path, key))
    elif isinstance(space, gym.spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _find_leaf_spaces(part, (*path, index))
    elif isinstance(space, ARRAY_SPACES):
        yield space
    else:
        remedy = "Encode it"
        if path:
            wrapper = "gymnasium.wrappers.FilterObservation(env, filter_keys=[...])"
            remedy = f"Remove the key {path[0]!r} with {wrapper}, which takes the keys to keep, or encode it"
        raise ValueError(
            f"The space of obs{_format_path(path)} is {type(space).__name__}, which is not supported: "
            "use Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of those. "
            f"{remedy} with TransformObservation."
        )


def _get_leaf_range(space: Any) -> tuple[Any, Any]:
    if isinstance(space, gym.spaces.Box):
        return space.low, space.high
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start), int(space.start + space.n - 1)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    return np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8)


def get_bounds(space: gym.Space[Any]) -> Bounds:
    if not (ranges := list(map(_get_leaf_range, _find_leaf_spaces(space)))):
        raise ValueError(f"The observation space {space} is empty. For a single state, use Discrete(1).")
    lows, highs = zip(*ranges, strict=True)
    return Bounds(
        np.concatenate([np.ravel(low) for low in lows], dtype=np.float64),
        np.concatenate([np.ravel(high) for high in highs], dtype=np.float64),
        np.concatenate([np.full(np.size(low), np.asarray(low).dtype.kind != "f") for low in lows]),
    )


def create_example(space: gym.Space[Any], highest: bool = False) -> Any:
    """A deterministic observation of `space`. Its discrete parts are at their lowest or `highest` value."""
    list(_find_leaf_spaces(space))  # raises for an unsupported space
    if isinstance(space, gym.spaces.Dict):
        return {key: create_example(part, highest) for key, part in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(create_example(part, highest) for part in space.spaces)
    low, high = _get_leaf_range(space)
    if isinstance(space, gym.spaces.Box):
        return np.clip(np.zeros_like(low), low, high)
    return high if highest else low
