"""The split of each row of a table, from a column of split names or from boolean columns such as `is_valid`."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from vitproof.data.sources.split_names import SPLIT_BY_WORD, parse_split_name
from vitproof.data.sources.table import IS_SET_BY_CELL, LEADING_ROW_COUNT, Table, normalize_header
from vitproof.errors import InputError

_SPLIT_HEADER = re.compile(r".*split.*|(data|image)?set(name|type)?|partition|usage|fold")
_FLAG_HEADER = re.compile(f"(?:is|in|for)?({'|'.join(SPLIT_BY_WORD)})(?:set|split|fold|image|img)?")
_IS_TRUE_BY_CELL = IS_SET_BY_CELL | {"yes": True, "y": True, "t": True, "no": False, "n": False, "f": False}
_MAX_DISTINCT_VALUES = 20


@dataclass(frozen=True)
class SplitParser:
    """The assignment of a table's rows to splits.

    Attributes:
        columns: Indices of the columns that determine the split.
        parse: Returns the split of a row, given its number and cells.
        unused_columns: Indices of the columns whose header suggests splits, but whose values name none.
    """

    columns: tuple[int, ...] = ()
    parse: Callable[[int, list[str]], str] = lambda row_number, cells: "all"
    unused_columns: tuple[int, ...] = ()


def create_split_parser(table: Table) -> SplitParser:
    """Find the split columns of `table`. One that is not named "split" or "subset" is identified by its values.

    Raises:
        InputError: If several columns could each be the split column.
    """
    if table.layout.split_column is not None:
        return _create_name_parser(table, table.layout.split_column)
    keys = list(map(normalize_header, table.header))
    name_columns, unused_columns, split_by_flag_column = [], [], {}
    for column, values in _collect_candidate_values(table, keys).items():
        flags = {_IS_TRUE_BY_CELL.get(value.lower()) for value in values if value}
        splits = set(map(_parse_split_cell, values))
        if (match := _FLAG_HEADER.fullmatch(keys[column])) and True in flags:
            if False in flags or "" in values:
                split_by_flag_column[column] = SPLIT_BY_WORD[match[1]]
        elif len(splits - {None}) > 1 or (len(splits) > 1 and _SPLIT_HEADER.fullmatch(keys[column])):
            name_columns.append(column)
        elif splits == {None} and len(values) > 1 and _SPLIT_HEADER.fullmatch(keys[column]):
            unused_columns.append(column)
    if len(name_columns) + bool(split_by_flag_column) > 1:
        names = " and ".join(f"'{table.header[column]}'" for column in (*name_columns, *split_by_flag_column))
        raise InputError(f"{table.path}: {names} could each be the split column. Keep one, or name one 'split'.")
    if name_columns:
        return _create_name_parser(table, name_columns[0])
    if split_by_flag_column:
        return SplitParser(tuple(split_by_flag_column), functools.partial(_parse_flags, table, split_by_flag_column))
    return SplitParser(unused_columns=tuple(unused_columns))


def _collect_candidate_values(table: Table, keys: list[str]) -> dict[int, set[str]]:
    """Return some distinct values of each column whose header or leading values suggest that it assigns splits."""
    values_by_column: dict[int, set[str]] = {
        column: set()
        for _, cells in itertools.islice(table.iterate_rows(), LEADING_ROW_COUNT)
        for column, key in enumerate(keys)
        if column not in (table.layout.path_column, *table.layout.label_columns)
        and (_SPLIT_HEADER.fullmatch(key) or _FLAG_HEADER.fullmatch(key) or cells[column].lower() in SPLIT_BY_WORD)
    }
    for _, cells in table.iterate_rows() if values_by_column else ():
        for column, values in values_by_column.items():
            if len(values) < _MAX_DISTINCT_VALUES:
                values.add(cells[column])
    return values_by_column


@functools.lru_cache(maxsize=_MAX_DISTINCT_VALUES)
def _parse_split_cell(cell: str) -> str | None:
    split, other_words = parse_split_name(cell)
    return split if other_words in ("", "public", "private") else None


def _create_name_parser(table: Table, column: int) -> SplitParser:
    def parse_name(row_number: int, cells: list[str]) -> str:
        if split := _parse_split_cell(cell := cells[column]):
            return split
        message = f"the split must be train, val or test, not '{cell}'." if cell else "the split is missing."
        if table.layout.split_column is None:
            message += f" If the column '{table.header[column]}' does not assign splits, rename it."
        raise table.create_row_error(row_number, message)

    return SplitParser((column,), parse_name)


def _parse_flags(table: Table, split_by_column: dict[int, str], row_number: int, cells: list[str]) -> str:
    splits = set()
    for column, split in split_by_column.items():
        if (is_true := _IS_TRUE_BY_CELL.get(cells[column].lower() or "false")) is None:
            message = f"'{table.header[column]}' must be true or false, not '{cells[column]}'."
            raise table.create_row_error(row_number, message)
        if is_true:
            splits.add(split)
    if len(splits) > 1:
        raise table.create_row_error(row_number, f"the image is in the splits {' and '.join(sorted(splits))}.")
    if splits:
        return splits.pop()
    for default_split in ("train", "test"):
        if default_split not in split_by_column.values():
            return default_split
    raise table.create_row_error(row_number, "the image is in no split. Assign one, or remove the row.")
