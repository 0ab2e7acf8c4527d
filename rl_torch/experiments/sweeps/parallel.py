"""Maps a function over tasks, on all the cores of this machine."""

import atexit
import contextlib
import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from typing import Any

from rl_torch.core import validation

MAX_JOBS = 1024

_imported_digests: dict[str, str] = {}
_task_counter = itertools.count()


def count_jobs(jobs: int | None) -> int:
    """Validates `jobs`. None means one for each core that this process may use."""
    import joblib

    return joblib.cpu_count() if jobs is None else validation.check_integer("jobs", jobs, high=MAX_JOBS)


def run_tasks[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    *,
    jobs: int | None = None,
    ordered: bool = True,
    on_crash: Callable[[Task], Result] | None = None,
) -> Generator[Result]:
    """Yields `function(task)` for each task. Closing the generator cancels the remaining tasks.

    Args:
        function: Runs in a worker process, on one thread.
        tasks: Consumed as workers become idle.
        jobs: The number of workers. 1 runs the tasks in this process.
        ordered: False yields each result as soon as it is ready.
        on_crash: Returns the result of a task that killed its worker twice. By default that raises.
    """
    if (jobs := count_jobs(jobs)) == 1:
        return (use_single_thread()(function)(task) for task in tasks)
    return _run_in_pool(function, tasks, jobs, ordered, on_crash)


@contextlib.contextmanager
def use_single_thread() -> Iterator[None]:
    """As in a worker: torch's thread count changes how sums round."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def restart_stale_workers(digests: Mapping[str, str]) -> None:
    """Workers outlive a call, and keep their imported modules. `digests` has one for each module's source."""
    if any(_imported_digests.get(module, digest) != digest for module, digest in digests.items()):
        from joblib.externals import loky

        loky.get_reusable_executor(reuse=True).shutdown()
    _imported_digests.update(digests)


def track_progress[Result](results: Generator[Result], total: int, label: str = "") -> Generator[Result]:
    """Yields `results`, with a progress bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield from results
        return
    from rich import progress
    from rich.console import Console

    columns = label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
    with bar, contextlib.closing(results):
        yield from bar.track(results, total)


def _run_in_pool(function: Any, tasks: Any, jobs: int, ordered: bool, on_crash: Any) -> Generator[Any]:
    import joblib

    queue, pending = enumerate(tasks), dict[int, Any]()

    def create_call(index: int, task: Any) -> object:
        pending[index] = task
        return joblib.delayed(_run_in_worker)(function, index, task, os.getpid(), os.getcwd(), sys.path)

    def run_batch(indexed_tasks: Iterable[tuple[int, Any]]) -> Generator[Any]:
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            return_as = "generator" if ordered else "generator_unordered"
            pool = joblib.Parallel(jobs, return_as=return_as, batch_size=1, max_nbytes=None)
        results = pool(itertools.starmap(create_call, indexed_tasks))
        try:
            for index, result in results:
                del pending[index]
                yield result
        finally:
            with warnings.catch_warnings(action="ignore"):  # joblib warns of the tasks that it cancels
                results.close()

    while True:
        with contextlib.suppress(BrokenExecutor):
            yield from run_batch(queue)
            return
        # A crash breaks the whole pool. Running the pending tasks one at a time isolates its cause.
        for index, task in sorted(pending.items()):
            try:
                yield from run_batch([(index, task)])
            except BrokenExecutor:
                if on_crash is None:
                    raise
                yield on_crash(pending.pop(index))


def _run_in_worker(function: Any, index: int, task: Any, parent_pid: int, cwd: str, path: list[str]) -> Any:
    if os.getpid() == parent_pid:  # where processes cannot be started, joblib runs the tasks itself
        return index, function(task)
    _initialize_worker(parent_pid)
    os.chdir(cwd)  # workers outlive a call, and the parent may have changed these since
    sys.path[:] = path
    result = function(task)
    if next(_task_counter) < 2:
        gc.freeze()  # joblib collects garbage every second, and traversing torch's modules takes 0.1 s
    return index, result


def skip_gc_at_exit() -> None:
    """Saves a second of collecting torch's objects, unless triton would print them as leaks."""
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


@functools.cache
def _initialize_worker(parent_pid: int) -> None:
    """The worker leaves SIGINT to its parent, and exits when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):  # a run installs its own handler
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    skip_gc_at_exit()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    if sys.platform == "win32":  # there os.getppid() keeps returning the id of a parent that has exited
        import _winapi

        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent_pid)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
    else:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
    os._exit(1)
