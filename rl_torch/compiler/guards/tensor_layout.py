"""Locates the machine words that hold a tensor's metadata, so that a kernel can compare them.

Asking torch costs 100 ns for each attribute of each tensor, which exceeds a whole update. The offsets are
private to torch, so they are measured on probe tensors. Where that fails, the guard asks torch instead.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rl_torch.core.compat.torch import get_tensor_impl_address, get_tensor_version

WORD_SIZE = 8
OBJECT_WORD_COUNT, IMPL_WORD_COUNT = 4, 22  # at least this many make up a tensor object, and a TensorImpl
MAX_INLINE_DIMENSIONS = 5  # a TensorImpl keeps further sizes elsewhere
ALIAS_COUNT = 16

type Word = tuple[int, int]  # an address, and its content


def _read_word(address: int) -> Word:
    return address, ctypes.c_int64.from_address(address).value


def _read_impl(tensor: Tensor) -> list[int]:
    return list((ctypes.c_int64 * IMPL_WORD_COUNT).from_address(get_tensor_impl_address(tensor)))


def _find_differences(first: list[int], second: list[int]) -> set[int]:
    return {WORD_SIZE * index for index, (a, b) in enumerate(zip(first, second, strict=True)) if a != b}


def _find_first_change(address: int, change: Callable[[], object]) -> int:
    """The offset of the first word that `change` alters. Nothing beyond it is read."""
    for offset in range(0, 64 * WORD_SIZE, WORD_SIZE):
        previous = _read_word(address + offset)
        change()
        if _read_word(address + offset) != previous:
            return offset
    raise ValueError("No word has changed.")


class TensorLayout(NamedTuple):
    """Offsets in bytes. Each list of words begins with the pointers that lead to the rest."""

    impl: int  # in the Python object
    metadata: list[int]  # in the TensorImpl: the storage, offset, sizes, strides and type
    autograd_pointer: int
    requires_grad: int  # behind that pointer
    version_pointer: int
    version: int  # behind that pointer, as 32 bits

    def read_metadata(self, tensor: Tensor) -> list[Word]:
        words = [_read_word(id(tensor) + self.impl)]
        impl = words[0][1]
        words += [_read_word(impl + offset) for offset in (*self.metadata, self.autograd_pointer)]
        if autograd_state := words[-1][1]:
            words.append(_read_word(autograd_state + self.requires_grad))
        return words

    def read_version(self, tensor: Tensor) -> list[Word]:
        """The last word holds the counter. An inference tensor has none, and gives two words."""
        words = [_read_word(id(tensor) + self.impl)]
        words.append(_read_word(words[0][1] + self.version_pointer))
        return [*words, _read_word(words[1][1] + self.version)] if words[1][1] else words


def _measure_layout() -> TensorLayout:
    """Raises ValueError if a probe does not single out one word."""
    probe = torch.zeros([1] * MAX_INLINE_DIMENSIONS, dtype=torch.float32, device="cpu")
    offsets = range(0, OBJECT_WORD_COUNT * WORD_SIZE, WORD_SIZE)
    impl_address = get_tensor_impl_address(probe)
    [impl] = [offset for offset in offsets if _read_word(id(probe) + offset)[1] == impl_address]
    # `detach` shares the version counter and `data` does not. Several of each rule out uninitialized padding.
    initial, aliases = _read_impl(probe), [(probe.detach(), probe.data) for _ in range(ALIAS_COUNT)]
    candidates = [
        _find_differences(initial, _read_impl(own)) - _find_differences(initial, _read_impl(shared))
        for shared, own in aliases
    ]
    [version_pointer] = set.intersection(*candidates)

    metadata: set[int] = set()
    numbers = torch.zeros(4**MAX_INLINE_DIMENSIONS + 1, dtype=torch.float64, device="cpu")[1:]
    for data in (numbers.view([4] * MAX_INLINE_DIMENSIONS), numbers[::2]):
        probe.data = data
        metadata |= _find_differences(initial, _read_impl(probe))

    initial = _read_impl(probe)
    changes = _find_differences(initial, _read_impl(probe.requires_grad_()))
    [autograd_pointer] = [offset for offset in changes if initial[offset // WORD_SIZE] == 0]
    autograd_state, counter = (_read_word(impl_address + p)[1] for p in (autograd_pointer, version_pointer))
    requires_grad = _find_first_change(autograd_state, lambda: probe.requires_grad_(not probe.requires_grad))
    version = _find_first_change(counter, lambda: torch.autograd.graph.increment_version(probe))
    if ctypes.c_uint32.from_address(counter + version).value != get_tensor_version(probe):
        raise ValueError("The version counter has another representation.")
    return TensorLayout(impl, sorted(metadata), autograd_pointer, requires_grad, version_pointer, version)


@functools.cache
def get_layout() -> TensorLayout | None:
    try:
        with torch.inference_mode(False):
            return _measure_layout()
    except ValueError:
        return None
