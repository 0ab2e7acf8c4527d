"""The command that draws the book's figures."""

import os
from pathlib import Path

from rl_torch.experiments.run_directories import create_output_directory
from rl_torch.experiments.sweeps.parallel import count_jobs
from rl_torch.figures import catalog


def figure(*name: str, out: Path | None = None, quick: bool = False, jobs: int | None = None) -> None:
    """Draw a figure of Sutton and Barto, and compare it with reference values.

    Args:
        name: Such as 9.1, example-6.2 or all. Omit it to list the names.
        out: The directory for the plot and its data. By default, a new one under runs/.
        quick: Use few runs, for an approximate figure in seconds.
        jobs: The number of processes. By default one for each core, or one in all with --quick.
    """
    if not name:
        print(f"Name a figure:\n{catalog.format_catalog()}")
        return
    figures = catalog.find_figures(" ".join(name))  # so that `Exercise 2.5` needs no quotes
    count_jobs(jobs)  # validates before the directory is created
    directory = create_output_directory("figures") if out is None else _prepare_directory(out, figures)

    from rl_torch.experiments.sweeps.budget import RunBudget

    misses, met_count = [], 0
    for spec in figures:
        print(spec.heading, flush=True)
        result = spec.compute_result(RunBudget(quick, jobs))
        is_approximate = quick and result.is_averaged  # a figure of one run is the same either way
        result.write_files(spec, directory, is_approximate)
        print(result.format_checks(is_approximate))
        print(f"  Wrote {', '.join(map(str, spec.get_paths(directory)))}\n", flush=True)
        misses += [f"{spec.name}: {check.quantity}" for check in result.checks if check.verdict == "MISS"]
        met_count += sum(check.verdict == "ok" for check in result.checks)
    if len(figures) > 1 and not quick:
        print(f"References met: {met_count}. Missed: {len(misses)}.", *misses, sep="\n  ")


def _prepare_directory(directory: Path, figures: list[catalog.FigureSpec]) -> Path:
    """Raises now if writing would fail, or overwrite a file, after minutes of work."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file, so figures cannot be written into it.")
    for path in (path for spec in figures for path in spec.get_paths(directory)):
        if path.exists():
            raise FileExistsError(f"{path} already exists. Remove it, or choose another --out directory.")
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"{directory} is not writable. Choose another directory with --out.")
    return directory
