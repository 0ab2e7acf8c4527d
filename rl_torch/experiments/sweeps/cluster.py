"""Runs tasks on a Ray cluster, whose workers need not share this machine's file system."""

import contextlib
import importlib.util
import itertools
import logging
import socket
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import rl_torch
from rl_torch.core.compat import ray as ray_compat
from rl_torch.experiments.config.parsing import Config
from rl_torch.experiments.sweeps import parallel, user_modules

MAX_RETRIES = 3
FIRST_PYTHON_WITHOUT_RAY = (3, 15)  # as in the marker of the ray extra
CONNECT_TIMEOUT_SECONDS = 5
SINGLE_THREAD_ENV = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class _Attempt(NamedTuple):
    reference: Any  # a ray.ObjectRef
    task: Any
    retry_count: int


@contextlib.contextmanager
def connect_to_cluster(address: str, configs: list[Config], jobs: int | None) -> Iterator[None]:
    """In this block, `run_tasks` has workers that can import the modules that `configs` name."""
    _check_ray_is_installed()
    _check_address(address)
    with tempfile.TemporaryDirectory(prefix="rl_torch_modules_") as modules, contextlib.ExitStack() as stack:
        user_modules.copy_modules(configs, Path(modules))
        options: Config = {"runtime_env": {"working_dir": modules, "env_vars": SINGLE_THREAD_ENV}}
        if address == "local":
            stack.enter_context(ray_compat.restrict_to_loopback())
            options |= {"num_cpus": parallel.count_jobs(jobs), "include_dashboard": False}
        import ray

        if ray.is_initialized():
            raise ValueError("This process is already connected to Ray. Call ray.shutdown() first.")
        stack.callback(ray.shutdown)
        with ray_compat.disable_uv_hook(), ray_compat.keep_sigterm_handler():
            ray.init(address, logging_level=logging.ERROR, **options)
        yield


def _check_ray_is_installed() -> None:
    spec = importlib.util.find_spec("ray")
    if spec and spec.origin:  # any directory named ray on sys.path has a spec, but no origin
        return
    if sys.version_info >= FIRST_PYTHON_WITHOUT_RAY:
        version = f"Python {sys.version_info[0]}.{sys.version_info[1]}"
        hint = "Use Python 3.14 for Ray, or omit --ray to use the cores of this machine."
        raise ValueError(f"Ray has no build for {version}, so the ray extra installs nothing. {hint}")
    raise ValueError('Ray is an extra. Install it with: pip install ".[ray]"')


def _check_address(address: str) -> None:
    """Ray itself retries an unreachable address for minutes."""
    if address in ("local", "auto"):
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"A Ray address is local, auto, HOST:PORT or ray://HOST:PORT, got {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None


def run_tasks(
    function: Any, tasks: Iterable[Any], *, jobs: int | None, on_crash: Any, ordered: bool = True
) -> Generator[Any]:
    """The equivalent of `parallel.run_tasks`. It calls `on_crash` after MAX_RETRIES retries."""
    import ray
    from ray import exceptions

    node_errors = exceptions.NodeDiedError, exceptions.LocalRayletDiedError, exceptions.ObjectLostError
    crash_errors = (*node_errors, exceptions.WorkerCrashedError, exceptions.OutOfMemoryError)
    # Ray's own retries are off: they do not count out-of-memory kills, which would be retried indefinitely.
    remote_function = ray.remote(num_cpus=1, max_retries=0)(_run_in_worker)
    queue, running = iter(tasks), list[_Attempt]()

    def submit_task(task: Any, retry_count: int) -> _Attempt:
        return _Attempt(remote_function.remote(function, task, rl_torch.__version__), task, retry_count)

    while True:
        # Twice the cores keeps every worker busy, and signals demand to an autoscaler.
        capacity = jobs or max(2, 2 * int(ray.cluster_resources().get("CPU", 0)))
        running += [submit_task(task, 0) for task in itertools.islice(queue, max(0, capacity - len(running)))]
        if not running:
            return
        references = [attempt.reference for attempt in running]
        [ready], _ = ray.wait(references[:1] if ordered else references)
        attempt = running.pop(index := references.index(ready))
        try:
            yield ray.get(ready)
        except crash_errors:
            if attempt.retry_count < MAX_RETRIES:
                running.insert(index, submit_task(attempt.task, attempt.retry_count + 1))
            else:
                yield on_crash(attempt.task)


def _run_in_worker(function: Any, task: Any, version: str) -> Any:
    if (installed := rl_torch.__version__) != version:
        raise ValueError(f"{socket.gethostname()} has rl_torch {installed}, and the sweep {version}.")
    return function(task)
