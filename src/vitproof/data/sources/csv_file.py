"""CSV files of image paths and labels, with detection of the delimiter and the header row."""

import csv
import functools
import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from vitproof.data.sources.table import (
    CAPTION_HEADERS,
    HEADER_ALIASES,
    ID_HEADERS,
    LEADING_ROW_COUNT,
    ColumnLayout,
    Table,
    has_image_suffix,
    infer_layout,
    iterate_lines,
    normalize_header,
    parse_header,
)
from vitproof.errors import InputError

_DELIMITERS = ",;\t|"


def parse_csv(path: Path) -> Table:
    """Detect the delimiter, the header and the columns of the CSV file `path`, from its leading rows.

    Raises:
        InputError: If the file is unreadable or ambiguous, or if no column identifies images.
    """

    def create_table(header: list[str], layout: ColumnLayout, delimiter: str, first_data_row: int) -> Table:
        rows = functools.partial(_iterate_data_rows, path, delimiter, header, first_data_row)
        return Table(path, header, layout, rows)

    rows_by_delimiter = {}
    for delimiter in _DELIMITERS:
        with closing(_iterate_rows(path, delimiter, strict=False)) as rows:
            leading_rows = [cells for _, cells in itertools.islice(rows, LEADING_ROW_COUNT)]
        rows_by_delimiter[delimiter] = leading_rows
        for row_index, cells in enumerate(leading_rows):
            if layout := parse_header(cells, path):
                return create_table(cells, layout, delimiter, row_index + 1)
        for row_index, cells in enumerate(leading_rows[:2]):
            if sorted(is_path := list(map(has_image_suffix, cells))) == [False, True]:
                header = leading_rows[0] if row_index and len(leading_rows[0]) == 2 else ["", ""]
                layout = _create_two_column_layout(path, header, is_path.index(True))
                return create_table(header, layout, delimiter, row_index)

    candidates = [
        create_table(cells, layout, delimiter, row_index + 1)
        for delimiter, leading_rows in rows_by_delimiter.items()
        for row_index, cells in enumerate(leading_rows)
        if _could_be_header(cells, leading_rows[row_index + 1 : row_index + 2])
        if (layout := infer_layout(cells, leading_rows[row_index + 1 :], path))
    ]
    if not candidates:
        raise InputError(f"{path} requires a header row with a 'path' column and a 'label' column.")
    return max(candidates, key=lambda table: (table.layout.is_label_declared, _has_known_path_header(table)))


def _create_two_column_layout(path: Path, header: list[str], path_column: int) -> ColumnLayout:
    other_column = 1 - path_column
    key = normalize_header(header[other_column])
    if key in HEADER_ALIASES["split"]:
        return ColumnLayout(path_column, (), other_column)
    if path.name == "metadata.csv" and key in CAPTION_HEADERS:
        return ColumnLayout(path_column, ())
    return ColumnLayout(path_column, (other_column,), is_label_declared=key in HEADER_ALIASES["label"])


def _could_be_header(cells: list[str], next_rows: list[list[str]]) -> bool:
    """Return False for a title row, which has one non-empty cell or is narrower than `next_rows`."""
    return sum(map(bool, cells)) > 1 and not any(any(next_cells[len(cells) :]) for next_cells in next_rows)


def _has_known_path_header(table: Table) -> bool:
    return normalize_header(table.header[table.layout.path_column]) in (*HEADER_ALIASES["path"], *ID_HEADERS)


def _iterate_data_rows(
    path: Path, delimiter: str, header: list[str], first_data_row: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells, padded to the length of `header`, of each row that is not a header."""
    column_count = len(header)
    for line_number, cells in itertools.islice(_iterate_rows(path, delimiter, strict=True), first_data_row, None):
        if len(cells) != column_count:
            if any(cells[column_count:]):
                raise _create_line_error(path, line_number, "too many cells. Quote values that contain the delimiter.")
            cells += [""] * (column_count - len(cells))
        if cells != header:
            yield line_number, cells


def _iterate_rows(path: Path, delimiter: str, strict: bool) -> Generator[tuple[int, list[str]], None, None]:
    """Yield the first line number and the stripped cells of each non-blank row."""
    line_number = 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            reader = csv.reader(iterate_lines(file, path), delimiter=delimiter, skipinitialspace=True, strict=strict)
            for cells in reader:
                if any(stripped_cells := [cell.strip() for cell in cells]):
                    yield line_number, stripped_cells
                line_number = reader.line_num + 1
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        message = f"{error}. Check for an unclosed quote, or for text after a closing quote."
        raise _create_line_error(path, line_number, message) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _create_line_error(path: Path, line_number: int, message: str) -> InputError:
    return InputError(f"{path}, line {line_number}: {message}")
