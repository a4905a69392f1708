"""The class of each row of a table, from a plain label, a one-element list or one-hot columns."""

import ast
import json
import re
from collections.abc import Callable, Collection

from vitproof.data.image_set import SPLIT_BY_ALIAS, check_class_count
from vitproof.data.sources.table import IS_SET_BY_CELL, Table, normalize_header
from vitproof.errors import InputError, format_truncated_list
from vitproof.label_map import normalize_class_name

_LIST_ITEM = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|-?\d++(?:\.\d++)?+)"""
# A list as JSON, Python or NumPy prints it, or as Label Studio wraps it. "[red]" is a class name, not a list.
_LIST = re.compile(rf"""(?:\{{"choices":\s*)?\[\s*+((?:{_LIST_ITEM}[\s,]*+)*+)\]\}}?""")
_LIST_PUNCTUATION = "[](){}'\""
_MULTI_LABEL_HINT = "Multi-label data is not supported: give each image exactly one class."


def create_label_parser(table: Table) -> Callable[[int, list[str]], str]:
    """Return a function from a row's number and cells to its class. Both raise InputError if a label is invalid."""
    columns = table.layout.label_columns
    if not columns:
        names = format_truncated_list(f"'{name}'" for name in table.header)
        raise InputError(f"{table.path} has no recognizable label column among {names}. Name one of them 'label'.")
    if len(columns) > 1:
        return lambda row_number, cells: _parse_one_hot(table, row_number, cells)
    (column,) = columns
    label_by_cell: dict[str, str] = {}
    list_flags: set[bool] = set()

    def parse_label(row_number: int, cells: list[str]) -> str:
        if (label := label_by_cell.get(cell := cells[column])) is None:
            match = _LIST.fullmatch(cell)
            label = label_by_cell[cell] = _parse_list(table, row_number, match) if match else cell
            check_cell(table, row_number, "label", label)
            if label.startswith(('[{"', '{"', "[[")):
                raise table.create_row_error(row_number, "the label is a nested object, not a class name.")
            list_flags.add(bool(match))
            if len(list_flags) > 1:
                raise table.create_row_error(row_number, "some labels are lists and others are not. Use one form.")
            check_class_count(len(label_by_cell), table.path)
        return label

    return parse_label


def check_cell(table: Table, row_number: int, field: str, value: str) -> None:
    """Raise InputError if `value`, which is the `field` of a row, is empty or contains a line break or a NUL."""
    if not value:
        raise table.create_row_error(row_number, f"the {field} is missing.")
    if "\n" in value or "\0" in value:
        message = f"the {field} contains a line break or a NUL. Check for an unclosed quote."
        raise table.create_row_error(row_number, message)
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise table.create_row_error(row_number, f"the {field} {value!a} is not valid Unicode.")


def check_class_names(table: Table, class_names: Collection[str]) -> None:
    """Raise InputError if `class_names` has two spellings of a class, a list of classes, or only split names."""
    if not table.layout.is_label_declared and len(class_names) > 1 and all(map(_is_split_name, class_names)):
        names = format_truncated_list(class_names)
        raise InputError(f"{table.path} has split names ({names}) but no labels. Add a column named 'label'.")
    is_plural = normalize_header(table.header[table.layout.label_columns[0]]) in ("labels", "tags", "classes")
    separator = re.compile(r"[|;,\s]+" if is_plural else r"\s*[|;,]\s*")
    name_by_key: dict[str, str] = {}
    known_names = {name.strip(_LIST_PUNCTUATION) for name in class_names}
    for name in class_names:
        parts = {part.strip(_LIST_PUNCTUATION) for part in separator.split(name)}
        if len(parts) > 1 and parts <= known_names:
            raise InputError(f"{table.path}: the label '{name}' lists {len(parts)} classes. {_MULTI_LABEL_HINT}")
        # Spreadsheets and data frames write the class 3 as 3.0.
        first_name = name_by_key.setdefault(re.sub(r"^(\d+)\.0+$", r"\1", normalize_class_name(name)), name)
        is_letter = len(name) == 1 and name.isalpha()  # In a character dataset, "a" and "A" are distinct classes.
        if first_name != name and not is_letter:
            raise InputError(
                f"{table.path} has both {first_name!r} and {name!r} as labels. Use one spelling per class."
            )


def _is_split_name(name: str) -> bool:
    return name.lower() in SPLIT_BY_ALIAS


def _parse_list(table: Table, row_number: int, match: re.Match[str]) -> str:
    if len(items := re.findall(_LIST_ITEM, match[1])) != 1:
        raise table.create_row_error(row_number, f"the label is a list of {len(items)} classes. {_MULTI_LABEL_HINT}")
    try:
        return str(json.loads(items[0]) if items[0].startswith('"') else ast.literal_eval(items[0])).strip()
    except (SyntaxError, ValueError):
        raise table.create_row_error(row_number, f"the label {match[0]} is not a valid list.") from None


def _parse_one_hot(table: Table, row_number: int, cells: list[str]) -> str:
    names = []
    for column in table.layout.label_columns:
        if (is_set := IS_SET_BY_CELL.get(cells[column])) is None:
            message = f"the one-hot column '{table.header[column]}' must be 0 or 1, not '{cells[column]}'."
            raise table.create_row_error(row_number, message)
        if is_set:
            names.append(table.header[column])
    if len(names) != 1:
        message = f"{len(names)} one-hot columns are 1 ({format_truncated_list(names) or 'none'}). {_MULTI_LABEL_HINT}"
        raise table.create_row_error(row_number, message)
    return names[0]
