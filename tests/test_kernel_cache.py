"""The cache of compiled kernels, in a copy of the package that forked processes import."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import numba
import pytest
from run_support import FORKSERVER, ROOT, fork_process

PROBE = """
from rl_torch.core.structs import Struct
from rl_torch.callee import get_result

class Probe(Struct):
    def run(self) -> int:
        return get_result()
"""


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "rl_torch", tmp_path / "site/rl_torch", ignore=ignored)
    (package / "probe.py").write_text(PROBE)
    set_result(package, 1)
    return package


def set_result(package, result):
    (package / "callee.py").write_text(f"def get_result() -> int:\n    return {result}\n")


def run_probe_in_this_process(package, results, barrier):
    home = str(package.parents[1] / "home")
    os.environ.update(HOME=home, XDG_CACHE_HOME=home)
    os.environ.pop("NUMBA_CACHE_DIR", None)
    numba.config.reload_config()
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(package.parent))
    for name in [name for name in sys.modules if name.startswith("rl_torch")]:
        del sys.modules[name]
    from rl_torch.probe import Probe

    from rl_torch.compiler.kernel import Kernel

    barrier.wait()
    results.put(Kernel(Probe(), "run")())


def run_probe(package, processes=1):
    results, barrier = FORKSERVER.SimpleQueue(), FORKSERVER.Barrier(processes, timeout=60)
    with contextlib.ExitStack() as stack:
        arguments = run_probe_in_this_process, package, results, barrier
        for process in [stack.enter_context(fork_process(*arguments)) for _ in range(processes)]:
            process.join()
            assert process.exitcode == 0
    return [results.get() for _ in range(processes)]


def list_entries(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*.nb[ic]")}


def test_compiles_at_once_leave_an_entry_that_is_reused_until_an_upgrade(package):
    assert run_probe(package, processes=3) == [1, 1, 1]
    written = list_entries(package)
    assert run_probe(package) == [1] and list_entries(package) == written != {}
    set_result(package, 2)  # in another file than the kernel's, which numba's own check misses
    assert run_probe(package) == [2]


@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install(package, tmp_path, has_home):
    """A file in the place of a directory stops root too, which permissions would not."""
    (package / "__pycache__").touch()
    if not has_home:
        (tmp_path / "home").touch()
    assert run_probe(package) == [1]
    assert not list_entries(package) and bool(list_entries(tmp_path)) == has_home


def test_damaged_entries_are_replaced(package):
    run_probe(package)
    for suffix in (".nbc", ".nbi", ".kernel"):
        next(package.rglob(f"*{suffix}")).write_bytes(b"\x80\x05junk")
        assert run_probe(package) == [1]
