"""Marks functions that torch.fx records as one call, without `torch.fx.wrap`'s patching of globals."""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import Proxy


def trace_as_leaf[F: Callable[..., Any]](function: F) -> F:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        for argument in args:
            if isinstance(argument, Proxy):
                return argument.tracer.create_proxy("call_function", call, args, {})
        return function(*args)

    return call  # type: ignore[return-value]
