"""Seeding, saving and restoring random generators, in types that `weights_only=True` loads."""

import contextlib
import functools
import inspect
import random
import threading
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_torch.core.introspection import get_cell_contents, get_closure_cells

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
MAX_DEPTH, MAX_ITEMS = 6, 64  # of the search for generators, which must not traverse large containers
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
DERIVED_STREAM = 4

_lock = threading.RLock()
_thread_ids: list[int] = []  # one entry for each active run
_outer_states: dict[str, Any] = {}  # of the global generators before the first active run


def pack_numpy(value: Any) -> Any:
    """`value` with its NumPy parts as tagged plain data."""
    if isinstance(value, np.ndarray | np.generic):
        return {"numpy": value.dtype.name, "data": value.tolist(), "scalar": isinstance(value, np.generic)}
    if isinstance(value, dict):
        return {key: pack_numpy(item) for key, item in value.items()}
    return type(value)(map(pack_numpy, value)) if type(value) in (list, tuple) else value


def unpack_numpy(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"numpy", "data", "scalar"}:
        array = np.array(value["data"], value["numpy"])
        return array[()] if value["scalar"] else array
    if isinstance(value, dict):
        return {key: unpack_numpy(item) for key, item in value.items()}
    return type(value)(map(unpack_numpy, value)) if type(value) in (list, tuple) else value


def find_generators(owners: dict[str, Any]) -> dict[str, Generator]:
    """The generators that environments, spaces or policies hold, each by the shortest path to it."""
    return find_instances(owners, Generator)


def find_instances(owners: dict[str, Any], cls: Any) -> dict[str, Any]:
    instances, seen, level = {}, {}, owners
    for _ in range(MAX_DEPTH):
        next_level: dict[str, Any] = {}
        for path, owner in level.items():
            if id(owner) not in seen:
                seen[id(owner)] = owner
                if isinstance(owner, cls):
                    instances[path] = owner
                else:
                    next_level |= {f"{path}.{name}": part for name, part in _get_children(owner).items()}
        level = next_level
    return instances


def _get_children(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list | tuple | dict):
        items = owner.values() if isinstance(owner, dict) else owner
        return dict(enumerate(items)) if len(owner) <= MAX_ITEMS else {}
    if isinstance(owner, type) or inspect.ismodule(owner):
        return {}
    if isinstance(owner, gym.Space):
        return {"np_random": owner.np_random, "spaces": getattr(owner, "spaces", ())}  # made on first use
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, **owner.keywords}
    if inspect.isfunction(owner):
        parts = {name: owner.__globals__.get(name) for name in owner.__code__.co_names}
        parts |= {name: get_cell_contents(cell) for name, cell in get_closure_cells(owner).items()}
        return parts | {"defaults": owner.__defaults__}
    if inspect.isroutine(owner):
        return {"self": getattr(owner, "__self__", None)}
    return dict(getattr(owner, "__dict__", {}))


def get_generator_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    """Seeds a generator or a Gymnasium space in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


def create_generator(class_label: str, state: Any, seed_sequence_state: Any) -> Generator | None:
    """A generator that accepts `state`, or None if `class_label` names a class of the user's."""
    class_name = class_label.rpartition(":")[2]
    if class_label.startswith("numpy.") and state["bit_generator"] in BIT_GENERATORS:
        seed_sequence = np.random.SeedSequence(**seed_sequence_state or {})
        bit_generator = getattr(np.random, state["bit_generator"])(seed_sequence)
        return (np.random.Generator if class_name == "Generator" else np.random.RandomState)(bit_generator)
    if class_label.startswith("torch"):
        return torch.Generator()
    return random.Random() if class_label == "random:Random" else None


def get_generator_states(generators: dict[str, Generator]) -> dict[str, Any]:
    return {path: get_generator_state(generator) for path, generator in generators.items()}


def set_generator_states(generators: dict[str, Generator], states: dict[str, Any]) -> None:
    for path in generators.keys() & states.keys():
        set_generator_state(generators[path], states[path])


def derive_seed(seed: int, index: int) -> int:
    """A seed that is independent of `seed`, and fits in the int32 that some environments need."""
    return int(np.random.default_rng([seed, DERIVED_STREAM, index]).integers(2**31 - 1))


def get_global_states() -> dict[str, Any]:
    """Dropout and users' policies draw from these."""
    legacy: Any = np.random.get_state(legacy=False)
    legacy["state"]["key"] = torch.from_numpy(legacy["state"]["key"].astype(np.int64))
    version, words, gauss = random.getstate()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    python = version, torch.from_numpy(np.array(words)), gauss
    return {"torch": torch.get_rng_state(), "cuda": cuda, "numpy": legacy, "python": python}


def set_global_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(states["cuda"])
    legacy, (version, words, gauss) = states["numpy"], states["python"]
    key = legacy["state"]["key"].numpy().astype(np.uint32)
    np.random.set_state(legacy | {"state": legacy["state"] | {"key": key}})
    random.setstate((version, tuple(words.tolist()), gauss))


def _has_other_threads() -> bool:
    return bool(set(_thread_ids) - {threading.get_ident()})


@contextlib.contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seeds the process-wide generators for a run, and restores the caller's states after it.

    Runs that overlap in threads share them. Only the first seeds and only the last restores, since either
    would make another run draw the same numbers twice.
    """
    with _lock:
        previous_states = None if _has_other_threads() else get_global_states()
        if previous_states is not None:
            if not _thread_ids:
                _outer_states.update(previous_states)
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
        _thread_ids.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _thread_ids.remove(threading.get_ident())
            if not _thread_ids:
                set_global_states(_outer_states)
            elif previous_states is not None and not _has_other_threads():
                set_global_states(previous_states)
