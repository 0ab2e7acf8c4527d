"""Fails if Ray changes a private name that rl_torch patches. test_ray.py tests the effect on a real Ray."""

import inspect
import signal

import pytest

from rl_torch.core.compat import ray as ray_compat

ray = pytest.importorskip("ray")


def test_uv_hook_flag_is_read_by_ray_and_disabled():
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(ray._private.worker)
    with ray_compat.disable_uv_hook():
        assert ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV is False


def test_sigterm_handler_is_kept():
    assert "utils.set_sigterm_handler(" in inspect.getsource(ray._private.worker)
    expected = signal.getsignal(signal.SIGTERM)
    with ray_compat.keep_sigterm_handler():
        ray._private.utils.set_sigterm_handler(lambda *_: None)
        assert signal.getsignal(signal.SIGTERM) is expected
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGTERM) is expected


def test_loopback_restriction_disables_cluster_mode_and_the_api_server():
    from ray._private.node import Node

    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    original = Node.start_api_server
    with ray_compat.restrict_to_loopback():
        assert ray._private.ray_constants.ENABLE_RAY_CLUSTER is False
        assert Node.start_api_server is not original
