"""The form that CSV, JSON and Parquet tables are parsed to, and the identification of their path and label columns."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from vitproof.data.decoding import IMAGE_SUFFIXES
from vitproof.errors import InputError, format_truncated_list
from vitproof.label_map import normalize_class_name

MAX_LINE_LENGTH = 4_000_000
LEADING_ROW_COUNT = 30
ROBOFLOW_TABLE_NAME = "_classes.csv"
IS_SET_BY_CELL = {
    **dict.fromkeys(("0", "0.0", "false", "False", "FALSE"), False),
    **dict.fromkeys(("1", "1.0", "true", "True", "TRUE"), True),
}

HEADER_ALIASES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagename", "photo"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset"),
}
# These apply, in order of preference, only to a table that has none of HEADER_ALIASES for the field.
ID_HEADERS = ("imageid", "imgid", "fileid", "imageurl", "images", "filepaths", "fname", "idcode", "id", "name", "url")
CAPTION_HEADERS = ("text", "caption", "prompt")
_SECONDARY_LABEL_HEADERS = ("choice", "choices", "labelname", "classes", "breed", "species", "diagnosis", "dx", "tags")
_LABEL_INDEX_HEADERS = ("labelid", "classid", "categoryid", "classindex")
_LABEL_STUDIO_HEADERS = ("id", "annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement")
_NON_LABEL_HEADERS = (
    *("", "unnamed0", "index", "width", "height", *CAPTION_HEADERS),
    *("set", "fold", "isvalid", "isval", "istest", "istrain", "group", "patient", "patientid", "subject", "video"),
    *HEADER_ALIASES["split"],
    *_LABEL_STUDIO_HEADERS,
)


@dataclass(frozen=True)
class ColumnLayout:
    """The columns of a table that have a known meaning.

    Attributes:
        path_column: Index of the image paths or ids.
        label_columns: Index of the labels, or the indices of one-hot columns. Empty if there are no labels.
        split_column: Index of the column named "split" or "subset", if there is one.
        is_label_declared: Whether the header states which columns are the labels. Otherwise they were inferred.
    """

    path_column: int
    label_columns: tuple[int, ...]
    split_column: int | None = None
    is_label_declared: bool = False


@dataclass(frozen=True)
class Table:
    """A table whose header has been parsed.

    Attributes:
        path: The file.
        header: The column names as typed. A name is empty if the file gives none.
        layout: The meaning of the columns.
        iterate_rows: Returns an iterator of (row number, cells), with at least one cell per column of `header`.
        row_unit: What the row numbers count, for messages: "line", "record" or "row".
    """

    path: Path
    header: list[str]
    layout: ColumnLayout
    iterate_rows: Callable[[], Iterator[tuple[int, list[str]]]]
    row_unit: str = "line"

    def create_row_error(self, row_number: int, message: str) -> InputError:
        """Return an InputError that prefixes `message` with the file and `row_number`."""
        return InputError(f"{self.path}, {self.row_unit} {row_number}: {message}")


def create_record_table(
    path: Path, iterate_records: Callable[[Path], Iterator[tuple[int, dict[str, Any]]]], row_unit: str
) -> Table:
    """Return the table of the numbered records that `iterate_records(path)` yields, with a column for each key.

    Raises:
        InputError: If the columns are ambiguous, or if none identifies images.
    """
    header = list(dict.fromkeys(key for _, record in iterate_records(path) for key in record))

    def iterate_rows() -> Iterator[tuple[int, list[str]]]:
        for number, record in iterate_records(path):
            yield number, [_format_cell(record.get(key)) for key in header]

    leading_rows = [cells for _, cells in itertools.islice(iterate_rows(), LEADING_ROW_COUNT)]
    if not (layout := infer_layout(header, leading_rows, path)):
        raise InputError(f"{path} requires one object per image, with a 'path' key and a 'label' key.")
    return Table(path, header, layout, iterate_rows, row_unit)


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def iterate_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the lines of `file`. Raise InputError at one over `MAX_LINE_LENGTH`, without reading the rest of it."""
    for line in iter(functools.partial(file.readline, MAX_LINE_LENGTH + 1), ""):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{path} has a line of more than {MAX_LINE_LENGTH:,} characters. Write one row per image.")
        yield line


def normalize_header(cell: str) -> str:
    """Return `cell` case-folded, with only its letters and digits."""
    return "".join(filter(str.isalnum, normalize_class_name(cell)))


def has_image_suffix(cell: str) -> bool:
    """Return whether `cell` ends with the suffix of a supported image format."""
    return Path(cell).suffix.lower() in IMAGE_SUFFIXES


def parse_header(header: list[str], path: Path) -> ColumnLayout | None:
    """Return the layout that `header` declares, or None if it does not name both a path and a label column."""
    keys = list(map(normalize_header, header))
    if path.name == ROBOFLOW_TABLE_NAME and keys[0] == "filename" and len(keys) > 2:
        # Every other column is a class, even one named "target" or "photo".
        return ColumnLayout(0, tuple(range(1, len(keys))), is_label_declared=True)
    if not all(set(keys) & set(HEADER_ALIASES[field]) for field in ("path", "label")):
        return None
    path_columns, label_columns, split_columns = (_find_field(header, field, path) for field in HEADER_ALIASES)
    return ColumnLayout(path_columns[0], label_columns, next(iter(split_columns), None), is_label_declared=True)


def infer_layout(header: list[str], leading_rows: list[list[str]], path: Path) -> ColumnLayout | None:
    """Return the layout that `header` and `leading_rows` imply together, or None if no column identifies images.

    Raises:
        InputError: If several columns could each be the path or the label column.
    """
    keys = list(map(normalize_header, header))
    rows = [cells for cells in leading_rows if len(cells) >= len(header) and cells != header]
    columns = range(len(header))
    path_columns = (
        _find_field(header, "path", path)
        or [column for column in columns if rows and all(has_image_suffix(cells[column]) for cells in rows)]
        or [keys.index(key) for key in ID_HEADERS if key in keys][:1]
    )
    if not path_columns or any(map(has_image_suffix, header)):
        return None
    if len(path_columns) > 1:
        raise _create_ambiguity_error([header[column] for column in path_columns], "path", path)
    split_column = next(iter(_find_field(header, "split", path)), None)
    if label_columns := _find_field(header, "label", path):
        return ColumnLayout(path_columns[0], label_columns, split_column, is_label_declared=True)

    candidates = [column for column in columns if column != path_columns[0] and keys[column] not in _NON_LABEL_HEADERS]
    binary_columns = [column for column in candidates if all(cells[column] in IS_SET_BY_CELL for cells in rows)]
    named_columns = [column for column in candidates if keys[column] in _SECONDARY_LABEL_HEADERS] or [
        column for column in candidates if keys[column] in _LABEL_INDEX_HEADERS
    ]
    if len(binary_columns) > 1 and set(named_columns) <= set(binary_columns):
        label_columns = tuple(binary_columns)
    elif len(named_columns) == 1 or len(candidates) == 1:
        label_columns = tuple(named_columns or candidates)
    return ColumnLayout(path_columns[0], label_columns, split_column)


def _find_field(header: list[str], field: str, path: Path) -> tuple[int, ...]:
    """Return the index of the column that has an alias of `field`, as a tuple of at most one element."""
    keys = list(map(normalize_header, header))
    columns = tuple(column for column, key in enumerate(keys) if key in HEADER_ALIASES[field])
    if len(columns) > 1 and keys.count(field) != 1:
        raise _create_ambiguity_error([header[column] for column in columns], field, path)
    return (keys.index(field),) if field in keys else columns


def _create_ambiguity_error(names: list[str], field: str, path: Path) -> InputError:
    quoted_names = format_truncated_list(f"'{name}'" for name in names[:-1]) + f" and '{names[-1]}'"
    return InputError(f"{path}: {quoted_names} could each be the {field} column. Name exactly one of them '{field}'.")
