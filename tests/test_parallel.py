import itertools
import os
from concurrent.futures import BrokenExecutor

import pytest
import torch

from rl_torch.experiments.sweeps.parallel import run_tasks


@pytest.mark.parametrize("jobs", [1, 2])
def test_results_are_in_task_order(jobs):
    assert list(run_tasks(lambda n: n * n, range(20), jobs=jobs)) == [n * n for n in range(20)]


def test_unordered_results_are_complete():
    assert sorted(run_tasks(abs, range(20), jobs=2, ordered=False)) == list(range(20))


def test_workers_are_other_processes_with_one_thread():
    [(process, threads)] = run_tasks(lambda _: (os.getpid(), os.environ["OMP_NUM_THREADS"]), [0], jobs=2)
    assert process != os.getpid()
    assert threads == "1"


def test_one_job_uses_one_thread_and_restores_the_thread_count():
    torch.set_num_threads(2)
    try:
        assert list(run_tasks(lambda _: torch.get_num_threads(), [0], jobs=1)) == [1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("jobs", [1, 2])
def test_tasks_are_consumed_lazily(jobs):
    results = run_tasks(abs, itertools.count(), jobs=jobs)
    assert list(itertools.islice(results, 3)) == [0, 1, 2]
    results.close()


def test_exception_propagates_to_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(run_tasks(lambda n: 1 / n, [1, 0], jobs=2))


def test_worker_crash_loses_only_its_own_result():
    def crash_at_three(n):
        return os._exit(1) if n == 3 else n

    results = run_tasks(crash_at_three, range(9), jobs=2, on_crash=lambda n: f"lost {n}")
    assert list(results) == [0, 1, 2, "lost 3", 4, 5, 6, 7, 8]
    with pytest.raises(BrokenExecutor):
        list(run_tasks(crash_at_three, [3], jobs=2))


@pytest.mark.parametrize("jobs", [0, -1, 1.5, 10**6])
def test_jobs_is_validated_eagerly(jobs):
    with pytest.raises(ValueError, match="jobs must be"):
        run_tasks(abs, [], jobs=jobs)
