"""What the tests' fork server imports once, so that each process starts quickly. It must start no thread."""

import importlib
import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # read when the libraries are imported
for name in ("pytest", "torch._dynamo", "rl_torch.api", "rl_torch.backends.cpu", "run_support"):
    importlib.import_module(name)
importlib.import_module("numba").njit(lambda: 0)()  # loads numba's own implementations
