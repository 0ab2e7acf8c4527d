"""`rl.report`."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_torch.experiments.reports import ranking
from rl_torch.experiments.reports.comparison import SCORES, Comparison, compare_groups
from rl_torch.experiments.reports.run_groups import find_run_groups
from rl_torch.experiments.reports.runs import METRICS
from rl_torch.experiments.reports.tables import escape_markdown, escape_unprintable, format_table, write_csv

DIRECTORY_NAME, PAGE_FILENAME, TITLE = "_report", "report.md", "# Report of rl_torch"
CSV_FILES = {
    "ranking.csv": ranking.generate_ranking_rows,
    "runs.csv": ranking.generate_run_rows,
    "curves.csv": ranking.generate_curve_rows,
}
PLOT_PATTERNS = ("learning_curves*.png", "sensitivity_*.png", "ranking*.png")
MAX_PRINTED_ROWS = 30
SELECTION_NOTE = "The best setting was chosen on these runs, which biases its score. Confirm it on new seeds."


@dataclass(frozen=True)
class Report:
    """`ranking` has the rows of ranking.csv, best first. Printing the report shows them as a table."""

    folder: Path
    ranking: list[dict[str, Any]]
    warnings: list[str]
    text: str

    def __repr__(self) -> str:
        return self.text


def report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    score: str = "mean",
) -> Report:
    """Ranks the settings of sweeps and runs, and writes plots, tables and CSV files.

    Args:
        folders: Sweep directories, run directories, or directories that contain them.
        out: The output directory. By default, _report/ in the first directory.
        metric: "return", "value_error" or "reward_per_step". By default it depends on what the runs logged.
        score: "mean" ranks by the metric's mean over the whole run, and "final" over the last tenth.
    """
    if not folders:
        raise ValueError("Pass at least one directory of a sweep or of runs.")
    if metric is not None and metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, got {metric!r}.")
    if score not in SCORES:
        raise ValueError(f"score must be one of {', '.join(SCORES)}, got {score!r}.")
    comparisons, warnings = list[Comparison](), []
    for env_id, groups in find_run_groups(list(map(Path, folders))).items():
        comparisons += (subsets := compare_groups(env_id, groups, metric, score))
        if keys := " or ".join({key: None for subset in subsets for key in subset.conditions}):
            reason = "because their scores are not comparable."
            warnings.append(f"Settings on {env_id} that differ in {keys} are not ranked together, {reason}")
    directory = Path(folders[0], DIRECTORY_NAME) if out is None else Path(out)
    _prepare_directory(directory)
    for name, generate_rows in CSV_FILES.items():
        rows = [row for comparison in comparisons for row in generate_rows(comparison)]
        write_csv(directory / name, rows, ranking.format_csv_field)
    sections = [_write_section(c, directory, f"_{c.title}" if comparisons[1:] else "") for c in comparisons]
    page = "\n\n".join([TITLE, *(_format_warning(text, markdown=True) for text in warnings), *sections])
    (directory / PAGE_FILENAME).write_text(f"{page}\n", encoding="utf-8")
    rows = [row for comparison in comparisons for row in ranking.generate_ranking_rows(comparison)]
    text = "\n\n".join([*map(_format_text, comparisons), *map(_format_warning, warnings)])
    return Report(directory, rows, warnings + [warning for c in comparisons for warning in c.warnings], text)


def _format_warning(text: str, markdown: bool = False) -> str:
    return f"**Warning:** {escape_markdown(text)}" if markdown else f"Warning: {escape_unprintable(text)}"


def _prepare_directory(directory: Path) -> None:
    """Removes a previous report's plots. Raises if a file that is not a report's would be overwritten."""
    directory.mkdir(parents=True, exist_ok=True)
    page = directory / PAGE_FILENAME
    paths = [path for name in (PAGE_FILENAME, *CSV_FILES, *PLOT_PATTERNS) for path in directory.glob(name)]
    previous = page.read_text(encoding="utf-8", errors="replace") if page.exists() else ""
    if paths and not previous.startswith(TITLE):
        raise FileExistsError(f"{paths[0]} is not part of a report. Choose another output directory.")
    for path in paths:
        if f"]({path.name})" in previous:
            path.unlink()
    page.write_text(TITLE, encoding="utf-8")  # so that an interrupted report is still recognized


def _format_caption(comparison: Comparison) -> str:
    direction = "higher" if comparison.metric.sign > 0 else "lower"
    caption = f"Ranked by the mean {comparison.score_title} ({direction} is better)."
    caption += "\nBrackets are 95% bootstrap-t intervals over runs, and differences are paired by seed."
    if not (scored := [entry for entry in comparison.entries if entry.scored_runs]):
        return caption
    entry = min(scored, key=lambda entry: len(entry.scored_runs))
    runs = "1 run" if len(entry.scored_runs) == 1 else f"{len(entry.scored_runs):,} runs"
    bound = f"may still occur in up to {entry.unseen_rate_bound:.1%} of runs (95% bound)."
    return f"{caption}\nThey exclude unseen failures: one that is absent from {runs} {bound}"


def _format_text(comparison: Comparison) -> str:
    table = format_table(itertools.islice(ranking.format_ranking(comparison), 1 + MAX_PRINTED_ROWS))
    if (omitted_count := len(comparison.ranking) - MAX_PRINTED_ROWS) > 0:
        table += f"\n... and {omitted_count:,} more in ranking.csv"
    warnings = map(_format_warning, comparison.warnings)
    return "\n".join([escape_unprintable(comparison.title), table, _format_caption(comparison), *warnings])


def _write_section(comparison: Comparison, directory: Path, suffix: str) -> str:
    """Saves the plots, and returns the Markdown that shows them."""
    from rl_torch.experiments.reports import plots

    table = format_table(ranking.format_ranking(comparison), markdown=True)
    parts = [f"## {escape_markdown(comparison.title)}", table, _format_caption(comparison)]
    if len(comparison.ranking) > 1:
        parts.append(SELECTION_NOTE)
    parts += [_format_warning(text, markdown=True) for text in comparison.warnings]
    if comparison.has_scores:
        for name, caption in plots.save_plots(comparison, directory, suffix).items():
            parts += [f"![{escape_markdown(name.removesuffix('.png'))}]({name})", caption]
    return "\n\n".join(parts)
