"""A figure's panels, and its measured values beside their references."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rl_torch.experiments.reports import tables
from rl_torch.experiments.reports.charts import Chart, Surface
from rl_torch.figures.catalog import FigureSpec

# A public reproduction's plots, a linear solve, a separate NumPy program, or the book's text.
Source = Literal["public", "exact", "simulated", "book"]
CHECK_COLUMNS = ("quantity", "measured", "reference", "source", "verdict")
QUICK_NOTE = "Quick mode: these values are rough, and the tolerances are meant for the full figure."


class Check(NamedTuple):
    quantity: str
    measured: str
    reference: str
    source: Source
    passed: bool | None = None  # None if the reference has no tolerance

    @property
    def verdict(self) -> str:
        return {True: "ok", False: "MISS", None: ""}[self.passed]


def check_close(
    quantity: str, value: float, reference: float, tolerance: float, source: Source = "public"
) -> Check:
    passed = abs(value - reference) <= tolerance
    return Check(quantity, f"{value:.4g}", f"{reference:g} ± {tolerance:g}", source, passed)


def check_digits(quantity: str, value: float, reference: str) -> Check:
    """An exact `value` must agree with every digit of `reference`."""
    decimals = len(reference.partition(".")[2])
    passed = f"{value:.{decimals}f}" == reference
    return Check(quantity, f"{value:.{decimals + 1}f}", reference, "exact", passed)


def check_less(quantity: str, lower: float, higher: float, source: Source = "book") -> Check:
    return Check(quantity, f"{lower:.4g} against {higher:.4g}", "lower", source, lower < higher)


class FigureResult:
    def __init__(self, caption: str, panels: Sequence[Chart | Surface], checks: Sequence[Check]) -> None:
        self.caption, self.panels, self.checks = caption, panels, checks
        self.curves = [curve for panel in panels if isinstance(panel, Chart) for curve in panel.curves]
        self.is_averaged = any(curve.run_count > 1 for curve in self.curves)
        # Only on a curve of points does each point have its own runs.
        counts = [(sum if c.style == "points" else max)(c.diverged_counts) for c in self.curves]
        self.diverged_note = f"Diverged runs: {sum(counts):,}." if any(counts) else ""
        self.check_rows = [{column: getattr(check, column) for column in CHECK_COLUMNS} for check in checks]

    def write_files(self, spec: FigureSpec, directory: Path, is_approximate: bool) -> None:
        from rl_torch.experiments.reports import drawing

        image_path, data_path, checks_path = spec.get_paths(directory)
        has_bands = any(curve.run_count >= Chart.min_band_runs for curve in self.curves)
        notes = [self.caption, "Bands are 95% bootstrap-t intervals over runs." if has_bands else ""]
        notes += [self.diverged_note, "Quick mode: rough values." if is_approximate else ""]
        figure = drawing.draw_panels(spec.heading, self.panels)
        drawing.save_figure(figure, " ".join(filter(None, notes)), image_path)
        rows = [row for panel in self.panels for row in panel.generate_rows()]
        tables.write_csv(data_path, rows, lambda value: f"{value:.7g}" if isinstance(value, float) else value)
        tables.write_csv(checks_path, self.check_rows, str)

    def format_checks(self, is_approximate: bool) -> str:
        lines = [tables.format_table([CHECK_COLUMNS, *(list(row.values()) for row in self.check_rows)])]
        if self.diverged_note:
            lines.append(f"{self.diverged_note} The plot marks where, and the data counts them.")
        if is_approximate:
            lines.append(QUICK_NOTE)
        return textwrap.indent("\n".join(lines), "  ")
