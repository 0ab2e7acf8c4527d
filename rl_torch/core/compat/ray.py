"""Patches of Ray's private API. Each lasts for a `with` block."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from unittest import mock


def disable_uv_hook() -> contextlib.AbstractContextManager[object]:
    """Under `uv run`, Ray's hook requires the whole project to be in `working_dir`."""
    return mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextlib.contextmanager
def keep_sigterm_handler() -> Iterator[None]:
    """Ray installs a Python handler that exits with 15, and a native one that prints a stack trace."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """A Ray that starts in this block listens on 127.0.0.1 alone, and contacts no other host."""
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # if Ray was imported before
        # Even with the dashboard and usage reports off, this server would query cloud metadata services.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield
