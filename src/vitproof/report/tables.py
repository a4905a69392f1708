"""The scores as CSV, Markdown and LaTeX files, and as a console table."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from vitproof.artifacts.audit import Estimate, GateResult
from vitproof.artifacts.storage import write_text
from vitproof.report.series import Series, list_summary_rows
from vitproof.runtime.console import escape_control_characters

_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {char: f"\\{char}" for char in "&%$#_{}"}
)


def write_tables(output_directory: Path, all_series: Sequence[Series]) -> None:
    """Write every metric to scores.csv, and the summary table to scores.md and scores.tex, in `output_directory`."""
    write_text(output_directory / "scores.csv", _format_csv(all_series))
    write_text(output_directory / "scores.md", _format_markdown(all_series))
    write_text(output_directory / "scores.tex", _format_latex(all_series))


def print_summary(all_series: Sequence[Series], sentences: Sequence[str], gates: Sequence[GateResult]) -> None:
    """Print the summary table, `sentences` and the results of `gates` to standard output."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    header, *rows = _build_summary_table(all_series, str, is_compact=True)
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)
    for sentence in (*sentences, *map(format_gate_result, gates)):
        console.print(escape_control_characters(sentence), soft_wrap=not console.is_terminal)


def format_gate_result(gate: GateResult) -> str:
    """Return one line that says whether `gate` passed, and at which value."""
    measurement = "(it could not be measured)" if gate.value is None else f"at {gate.value:.4f}"
    return f"Gate {gate.description}: {'passed' if gate.passed else 'FAILED'} {measurement}"


def _build_summary_table(
    all_series: Sequence[Series], escape: Callable[[str], str], is_compact: bool = False
) -> list[list[str]]:
    """Return the header and the rows, in percent. With `is_compact`, only a comparison's differences have intervals."""
    baseline, *candidates = all_series
    with_intervals = not (is_compact and candidates)
    header = [
        "%, with 95% interval",
        *(series.name for series in all_series),
        *(f"{series.name} - {baseline.name}" for series in candidates),
    ]
    rows = [
        [
            row.title,
            *(_format_percentage(series.metrics[row.metric], "", with_intervals) for series in all_series),
            *(_format_percentage(series.differences[row.metric], "+") for series in candidates),
        ]
        for row in list_summary_rows(baseline)
    ]
    return [[escape(escape_control_characters(cell)) for cell in row] for row in (header, *rows)]


def _get_value_and_bounds(estimate: Estimate) -> tuple[float, float, float]:
    return estimate["value"], estimate["low"], estimate["high"]


def _format_percentage(estimate: Estimate, sign_option: str, with_interval: bool = True) -> str:
    value, low, high = (f"{100 * number:{sign_option}.1f}" for number in _get_value_and_bounds(estimate))
    return f"{value} ({low} to {high})" if with_interval else value


def _format_markdown(all_series: Sequence[Series]) -> str:
    header, *rows = _build_summary_table(all_series, lambda text: re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text))
    alignment_row = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignment_row, *rows))


def _format_latex(all_series: Sequence[Series]) -> str:
    header, *rows = _build_summary_table(all_series, lambda text: text.translate(_LATEX_ESCAPES))
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline", " & ".join(header) + r" \\", r"\hline"]
    lines += [" & ".join(row) + r" \\" for row in rows]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def _format_csv(all_series: Sequence[Series]) -> str:
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["model", "minus", "metric", "value", "low", "high", "n"])
    for series in all_series:
        for baseline_name, estimates in (("", series.metrics), (all_series[0].name, series.differences)):
            for metric, estimate in estimates.items():
                numbers = [f"{number:.6g}" for number in _get_value_and_bounds(estimate)]
                writer.writerow(
                    [*map(_escape_csv_formula, (series.name, baseline_name, metric)), *numbers, estimate["n"]]
                )
    return buffer.getvalue()


def _escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
