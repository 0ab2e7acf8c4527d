import threading
import warnings

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rl_torch.core.compat import torch as compat


def do_nothing(*args):
    return None


def create_optimizer():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)


def test_module_dicts_are_live_and_not_recursive():
    module = nn.Sequential(nn.Linear(1, 1))
    parameters, buffers = compat.get_parameter_dict(module), compat.get_buffer_dict(module)
    module.scale = nn.Parameter(torch.ones(1))
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert list(parameters) == ["scale"]
    assert list(buffers) == ["saved", "unsaved"]
    assert compat.get_submodule_dict(module) == {"0": module[0]}
    assert compat.get_non_persistent_buffer_names(module) == {"unsaved"}


def test_mode_dependent_layers():
    for layer in (nn.Dropout(), nn.AlphaDropout(), nn.BatchNorm1d(1), nn.InstanceNorm1d(1), nn.RReLU()):
        assert isinstance(layer, compat.MODE_DEPENDENT_LAYERS)
    assert not isinstance(nn.LayerNorm(1), compat.MODE_DEPENDENT_LAYERS)


def test_tensor_hooks():
    tensor = torch.ones(1, requires_grad=True)
    assert not compat.get_tensor_hooks(tensor)
    tensor.register_hook(do_nothing)
    assert list(compat.get_tensor_hooks(tensor).values()) == [do_nothing]


def test_tensor_version_counts_in_place_modifications():
    tensor = torch.ones(1)
    initial_version = compat.get_tensor_version(tensor)
    tensor.add_(1)
    assert compat.get_tensor_version(tensor) == initial_version + 1


def test_impl_address_identifies_the_tensor_and_not_its_memory():
    tensor = torch.ones(1)
    address = compat.get_tensor_impl_address(tensor)
    tensor.data = torch.ones(2)
    assert (
        compat.get_tensor_impl_address(tensor) == address != compat.get_tensor_impl_address(tensor.detach())
    )


def test_is_vmap_batched():
    assert not compat.is_vmap_batched(torch.ones(2))
    assert torch.vmap(lambda row: row * compat.is_vmap_batched(row))(torch.ones(2)).tolist() == [1, 1]


def test_leaves_of_nested_containers():
    assert compat.get_leaves(([1], {"key": 2})) == [1, 2]
    assert compat.map_leaves(str, ([1], {"key": 2})) == (["1"], {"key": "2"})


def test_compute_gradients_allows_unused_inputs_and_does_not_accumulate():
    used, unused = torch.tensor(3.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    gradients = compat.compute_gradients(used**2, torch.tensor(0.5), [used, unused])
    assert gradients == (3.0, None)
    assert used.grad is None


@pytest.mark.parametrize("name", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_module_hook_dicts(name):
    module = nn.Identity()
    module.register_state_dict_pre_hook(do_nothing)
    for hook_dicts, register_hook in (
        (compat.get_hook_dicts(module), getattr(module, f"register_{name}")),
        (compat.GLOBAL_MODULE_HOOK_DICTS, nn.modules.module.register_module_forward_hook),
    ):
        assert not any(hook_dicts)
        with register_hook(do_nothing):
            assert any(hook_dicts)
            assert compat.is_forward_patched(module) == (
                "forward" in name and any(compat.get_hook_dicts(module))
            )


def test_optimizer_hook_dicts():
    optimizer = create_optimizer()
    for hook_dicts, register_hook in (
        (compat.get_hook_dicts(optimizer), optimizer.register_step_post_hook),
        (compat.GLOBAL_OPTIMIZER_HOOK_DICTS, register_optimizer_step_pre_hook),
    ):
        assert not any(hook_dicts)
        with register_hook(do_nothing):
            assert any(hook_dicts)


def test_scheduler_does_not_count_as_a_replaced_step():
    optimizer = create_optimizer()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "step" in vars(optimizer) and not compat.is_step_replaced(optimizer)
    optimizer.step = do_nothing
    assert compat.is_step_replaced(optimizer)


def test_marked_optimizer_prevents_the_scheduler_warning():
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        torch.optim.lr_scheduler.StepLR(create_optimizer(), 1).step()
    scheduler = torch.optim.lr_scheduler.StepLR(create_optimizer(), 1)
    compat.mark_optimizer_stepped(scheduler.optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_swap_storage_memory():
    zeros, ones = torch.zeros(2), torch.ones(2)
    compat.swap_storage_memory(zeros.untyped_storage(), ones.untyped_storage())
    assert (zeros.tolist(), ones.tolist()) == ([1, 1], [0, 0])


def test_remapped_storage_shares_its_pages():
    tensor = torch.zeros(2).share_memory_()
    alias = torch.empty(0).set_(compat.remap_shared_storage(tensor.untyped_storage()))
    tensor += 1
    assert alias.data_ptr() != tensor.data_ptr()
    assert alias.tolist() == [1, 1]


def test_await_share_memory_holds_a_lock_for_the_call():
    get_locks = compat.await_share_memory(lambda storage: list(compat.SHARE_MEMORY_LOCKS.values()))
    [lock] = get_locks(torch.UntypedStorage(1))
    assert isinstance(lock, type(threading.RLock()))
    assert not compat.SHARE_MEMORY_LOCKS


def test_add_each_in_place():
    tensors = [torch.ones(2), torch.zeros(1)]
    compat.add_each_in_place(tensors, [torch.ones(2), torch.ones(1)], alpha=2.0)
    assert [tensor.tolist() for tensor in tensors] == [[3.0, 3.0], [2.0]]
