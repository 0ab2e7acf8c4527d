"""Stores builtin data as one compressed tensor, which `torch.load` reads faster than many objects."""

import io
import pickle
import zlib
from typing import Any, NoReturn

import numpy as np
import torch


class BuiltinsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def serialize_builtins(data: Any) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(zlib.compress(pickle.dumps(data, 5), 1), np.uint8).copy())


def deserialize_builtins(tensor: torch.Tensor) -> Any:
    return BuiltinsUnpickler(io.BytesIO(zlib.decompress(tensor.numpy().tobytes()))).load()
