"""Turns Ctrl-C and SIGTERM into a stop between two steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from rl_torch.runtime.progress import Progress


class Interrupts:
    """The first signal stops the loop, and `reraise` then acts on it. A second one acts at once."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.received: int | None = None
        self._raises_immediately = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:
                    self._handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *exception_info: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def raise_immediately(self) -> Iterator[None]:
        """Around slow work that leaves nothing to save, such as compiling."""
        self._raises_immediately = True
        try:
            self.reraise()
            yield
        except Exception:
            self.reraise()  # numba may have turned the interruption into an error of its own
            raise
        finally:
            self._raises_immediately = False

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        is_second, self.received, self.progress.until_step = self.received is not None, number, 0
        if is_second or self._raises_immediately:
            self.reraise()

    def reraise(self) -> None:
        if self.received is not None:
            if callable(previous_handler := self._handlers.get(self.received)):  # the caller's own clean-up
                previous_handler(self.received, None)
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)
