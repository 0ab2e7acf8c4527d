"""Solves (I − P)x = b for a substochastic P, in memory that is linear in the nonzero entries of P."""

import importlib
from typing import Any

import numpy as np

from rl_torch.core.structs import FloatArray

SparseArray = Any

MAX_FILL_FACTOR, FILL_ALLOWANCE = 20, 2**24  # LU factors may hold the larger of factor × entries and this
MAX_ITERATIONS = 1000
MAX_BACKWARD_ERROR = 1e-12
NO_PIVOTING = {"diag_pivot_thresh": 0}  # an M-matrix needs none, and pivoting adds fill-in


def load_sparse() -> Any:
    """scipy.sparse, which is slow to import, and which most runs do not need."""
    return importlib.import_module("scipy.sparse")


def solve_system(system: SparseArray, right_side: FloatArray) -> FloatArray:
    """Factorises `system` if its factors are small, and otherwise iterates. `right_side` may be a matrix."""
    if not right_side.size:
        return right_side
    system = system.tocsc()
    fill_limit = max(FILL_ALLOWANCE, MAX_FILL_FACTOR * system.nnz)
    if system.shape[0] ** 2 <= fill_limit or _compute_envelope_size(system) <= fill_limit:
        return load_sparse().linalg.splu(system, **NO_PIVOTING).solve(right_side)
    return _solve_iteratively(system, right_side.reshape(len(right_side), -1)).reshape(right_side.shape)


def _compute_envelope_size(system: SparseArray) -> int:
    """The entries of one triangular factor under a bandwidth-reducing order: an estimate of the fill-in."""
    ranks = np.argsort(load_sparse().csgraph.reverse_cuthill_mckee(system))
    rows, columns = (ranks[indices] for indices in system.nonzero())
    widths = np.zeros(len(ranks), np.int64)
    np.maximum.at(widths, np.maximum(rows, columns), np.abs(rows - columns))
    return int(widths.sum())


def _solve_iteratively(system: SparseArray, right_sides: FloatArray) -> FloatArray:
    """A chain that mixes quickly needs no preconditioner. One that does not gets an incomplete LU."""
    solutions, preconditioner = [], None
    for right_side in right_sides.T:
        solution = _run_lgmres(system, right_side, preconditioner)
        if solution is None and preconditioner is None:
            options = {"drop_tol": 1e-8, "fill_factor": MAX_FILL_FACTOR, **NO_PIVOTING}
            factors = load_sparse().linalg.spilu(system, **options)
            preconditioner = load_sparse().linalg.LinearOperator(system.shape, factors.solve)
            solution = _run_lgmres(system, right_side, preconditioner)
        if solution is None:
            failure = f"over {system.shape[0]:,} states did not converge in {MAX_ITERATIONS:,} iterations"
            raise ValueError(f"The linear solve {failure}. Lower gamma, or use sample_values.")
        solutions.append(solution)
    return np.stack(solutions, axis=1)


def _run_lgmres(system: SparseArray, right_side: FloatArray, preconditioner: Any) -> FloatArray | None:
    """None unless the residual is at the level of rounding error."""
    options = {"rtol": 1e-14, "maxiter": 5, "inner_m": 20, "M": preconditioner}
    solution = np.zeros(len(right_side))
    for _ in range(MAX_ITERATIONS // (options["maxiter"] * options["inner_m"])):
        solution, _ = load_sparse().linalg.lgmres(system, right_side, solution, **options)
        scale = np.abs(solution).max() + np.abs(right_side).max()
        if np.abs(system @ solution - right_side).max() <= MAX_BACKWARD_ERROR * scale:
            return solution
    return None
