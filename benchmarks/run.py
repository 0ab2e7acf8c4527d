"""Runs the benchmarks on one core, and prints Markdown tables. docs/performance.md has the method."""

import argparse
import importlib
import os

SECTIONS = {"peers": "against_peers", "scaling": "scaling", "matrix": "matrix"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--jax", metavar="PYTHON", help="an interpreter that has jax and gymnax")
    parser.add_argument("--mushroom", metavar="PYTHON", help="an interpreter that has mushroom-rl")
    parser.add_argument("--full", action="store_true", help="every case of the matrix")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose names contain this")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"unknown section {unknown.pop()}")
    # Before torch is imported, and inherited by the peers' processes.
    os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for section in options.sections or SECTIONS:
        importlib.import_module(SECTIONS[section]).run(options)
