"""Reads the names and closures of Python definitions."""

import functools
from types import CellType, FunctionType
from typing import Any

MISSING: Any = object()
LRU_CACHE_TYPE = type(functools.cache(int))


def get_label(definition: Any) -> str:
    """Identifies a class, function or module across processes."""
    module = getattr(definition, "__module__", None) or ""
    name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", None) or definition
    return f"{module.replace('__mp_main__', '__main__')}:{name}"


def get_package(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "").partition(".")[0]


def get_closure_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def get_cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable is not assigned yet
        return MISSING
