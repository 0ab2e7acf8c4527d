"""Compiles a method of a struct, from its generated module."""

import contextlib
import functools
import gc
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba import types

from rl_torch.compiler.cache import LOADED_TEXTS, KernelSource
from rl_torch.compiler.layout import KernelAddress, KernelType, StructType, get_address, link
from rl_torch.compiler.module import LOCATION_PATTERN, NUMBA_TYPES
from rl_torch.core.compat import numba as compat
from rl_torch.core.errors import CompileError
from rl_torch.core.structs import Struct, is_builtin

_inlined_functions: dict[str, Any] = {}


def inline(boundscheck: bool) -> Callable[[Any], Any]:
    """Decorates a generated function. Built-in code checks its own indices, and a user's may not."""

    def decorate(function: Any) -> Any:
        if function.__name__ not in _inlined_functions:
            options = {"forceinline": True, "boundscheck": boundscheck, **compat.INLINE_OPTIONS}
            _inlined_functions[function.__name__] = numba.njit(error_model="numpy", **options)(function)
        return _inlined_functions[function.__name__]

    return decorate


def _describe_error(error: Exception) -> str:
    """The first cause, and the user's own line, from numba's pages of nested errors."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    noise = ("Failed in", "- Resolution failure", "During:", "File ", "No implementation of")
    lines = [line.strip() for line in text.splitlines()]
    cause = next((line for line in lines if line and not line.startswith(noise)), lines[0])
    cause = next((line for line in lines if "is assigned a float" in line), cause)
    cause = re.sub(r"_[0-9a-f]{12}\b|(?<=Record)\(.*?;True\)", "", cause)
    cause = cause.removeprefix(">>> ").removeprefix("TypingError: ")[:200].rstrip(".")
    for name, line_number in re.findall(r'(\w+)\.kernel>?(?:", line | \()(\d+)', text):
        if location := LOCATION_PATTERN.search(LOADED_TEXTS[name].splitlines()[int(line_number) - 1]):
            return f"at {location[1]}: {cause}"
    return cause


@contextlib.contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Compiling makes so many objects that looking for garbage among torch's takes a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compile_source(source: KernelSource, signature: Any, boundscheck: bool, attempt: str) -> Any:
    function, has_file = source.load_entry(omits_callees=attempt == "load")
    options = {
        "cache": has_file and attempt != "uncached",
        "boundscheck": boundscheck,
        **compat.ENTRY_OPTIONS,
    }
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    try:
        dispatcher.compile(signature)
    except Exception:
        compat.clear_cache(dispatcher)  # if the entry is damaged, the next process writes a good one
        raise
    return dispatcher


def _load_or_compile(source: KernelSource, signature: Any, boundscheck: bool) -> Any:
    if any(map(Path.is_file, source.paths)):
        with contextlib.suppress(Exception):  # numba has no usable entry
            return _compile_source(source, signature, boundscheck, "load")
    try:
        return _compile_source(source, signature, boundscheck, "cached")
    except compat.COMPILE_ERRORS:
        raise
    except Exception:  # an unwritable or damaged cache, which may raise anything
        source.generate_text()
        return _compile_source(source, signature, boundscheck, "uncached")


@functools.cache
@_pause_garbage_collector()
def _compile_method(struct_type: StructType, method_name: str) -> tuple[Any, KernelType]:
    function = getattr(struct_type.owner, method_name)
    *argument_types, result_type = function.__annotations__.values()
    signature = NUMBA_TYPES[result_type](types.int64, *(NUMBA_TYPES[t] for t in argument_types))
    try:
        source = KernelSource(struct_type, method_name)
        dispatcher = _load_or_compile(source, signature, not is_builtin(function))
    except (CompileError, *compat.COMPILE_ERRORS) as error:
        if (user_class := struct_type.find_user_class()) is None:
            raise
        cause = str(error) if isinstance(error, CompileError) else _describe_error(error)
        raise CompileError(
            f"Cannot compile {user_class.__name__}{' ' if cause.startswith('at ') else ': '}{cause}. "
            'Use engine="auto" or "autograd".'
        ) from None
    return dispatcher, KernelType(result_type, tuple(argument_types))


class Kernel(KernelAddress):
    """One method of one struct, compiled on its own. Python can call it, and so can other kernels."""

    def __init__(self, struct: Struct, method_name: str, struct_type: StructType | None = None) -> None:
        """`struct_type` is the result of `link(struct)`, if the caller has it."""
        dispatcher, self.type = _compile_method(struct_type or link(struct), method_name)  # type: ignore[arg-type]
        self.struct, self.struct_address = struct, get_address(struct)
        entry_point, self.function_address = compat.get_entry_points(dispatcher)
        self.call = functools.partial(entry_point, self.struct_address)

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)
