"""The console output of `vitproof check`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.cells import cell_len

from vitproof.data.validation import DatasetReport
from vitproof.label_map import normalize_class_name
from vitproof.runtime.console import escape_control_characters

_MAX_CLASS_ROWS = 200
_HEAD_AND_TAIL_ROWS = 10
_MAX_SET_COLUMNS = 8


def print_dataset_report(report: DatasetReport, page_path: Path | None = None) -> None:
    """Print the class counts, notes, problems and status of `report`, and any `page_path`, to standard output."""
    paragraphs = [
        _format_summary_table(report.counts),
        _format_class_table(dict(list(report.counts.items())[:_MAX_SET_COLUMNS])),
        *(f"Note: {note}" for note in report.notes),
        *(f"Problem: {problem}" for problem in report.problems),
        *([f"Report: {page_path}"] if page_path else []),
        format_status(report),
    ]
    print(escape_control_characters("\n\n".join(paragraphs), allowed_characters="\n"))


def format_status(report: DatasetReport) -> str:
    """Return a sentence that says whether `report` passed, with the numbers of problems and notes."""
    return f"{'Passed' if report.passed else 'Failed'}: {len(report.problems)} problem(s), {len(report.notes)} note(s)."


def _format_summary_table(counts_by_set: Mapping[str, Mapping[str, int]]) -> str:
    rows = [
        [set_name, *(f"{aggregate(list(class_counts.values())):,}" for aggregate in (sum, len, min, max))]
        for set_name, class_counts in counts_by_set.items()
    ]
    return _format_table([["set", "images", "classes", "smallest", "largest"], *rows])


def _format_class_table(counts_by_set: Mapping[str, Mapping[str, int]]) -> str:
    """Format one row per class and one column per set. Names that differ only in spelling between sets share a row."""
    counts_by_class: dict[str, list[int]] = {}
    row_name_by_key: dict[str, str] = {}
    for column, class_counts in enumerate(counts_by_set.values()):
        for name, count in class_counts.items():
            row_name = name if name in counts_by_class else row_name_by_key.get(normalize_class_name(name), name)
            counts_by_class.setdefault(row_name, [0] * len(counts_by_set))[column] += count
        row_name_by_key = {normalize_class_name(name): name for name in counts_by_class}

    row_names, footer = list(counts_by_class), ""
    if len(row_names) > _MAX_CLASS_ROWS:
        sorted_names = sorted(row_names, key=counts_by_class.__getitem__)
        row_names = sorted_names[:_HEAD_AND_TAIL_ROWS] + sorted_names[-_HEAD_AND_TAIL_ROWS:]
        footer = (
            f"\nShowing the {_HEAD_AND_TAIL_ROWS} smallest and the {_HEAD_AND_TAIL_ROWS} largest of "
            f"{len(sorted_names):,} classes."
        )
    rows = [[name, *(f"{count:,}" for count in counts_by_class[name])] for name in row_names]
    return _format_table([["class", *counts_by_set], *rows]) + footer


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-align the first column of `rows` and right-align the others, without wrapping or truncation."""
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = []
    for row in escaped_rows:
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join([row[0] + paddings[0], *map(str.__add__, paddings[1:], row[1:])]))
    return "\n".join(lines)
