"""The Parquet files of an audit: per-image outcomes and thumbnails, one file of each per step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vitproof.artifacts.record import Record, map_to_key
from vitproof.artifacts.storage import write_atomically
from vitproof.errors import InputError

SHIFT_STEP_PREFIX = "shift-"
BENCHMARK_STEP_PREFIX = "copies-"


class AuditStep(StrEnum):
    """The names of the audit steps, which name their files. Shift sets and benchmarks have numbered steps."""

    WEIGHTS = "weights"
    CLEAN = "clean"
    PATCH = "patch"
    CUE_CONFLICT = "cue-conflict"
    REDUNDANCY = "redundancy"
    ATTENTION = "attention"
    CORRUPTION = "corruption"


class Column(StrEnum):
    """The columns of the outcome and thumbnail tables."""

    CONDITION = "condition"
    IMAGE_KEY = "image"
    NAME = "name"
    LABEL = "label"
    PREDICTION = "prediction"
    CORRECT = "correct"
    IN_TOP5 = "in_top5"
    CONFIDENCE = "confidence"
    VALUE = "value"
    JPEG = "jpeg"
    ATTENTION = "attention"
    ATTENTION_WIDTH = "attention_width"


_DICTIONARY_STRING = pa.dictionary(pa.int32(), pa.string())
_OUTCOME_SCHEMA = pa.schema(
    {
        Column.CONDITION: _DICTIONARY_STRING,
        Column.IMAGE_KEY: pa.uint64(),
        Column.NAME: _DICTIONARY_STRING,
        Column.LABEL: _DICTIONARY_STRING,
        Column.PREDICTION: _DICTIONARY_STRING,
        Column.CORRECT: pa.bool_(),
        Column.IN_TOP5: pa.bool_(),
        Column.CONFIDENCE: pa.float32(),
        Column.VALUE: pa.float32(),
    }
)
_THUMBNAIL_SCHEMA = pa.schema(
    {
        Column.CONDITION: pa.string(),
        Column.IMAGE_KEY: pa.uint64(),
        Column.NAME: pa.string(),
        Column.LABEL: pa.string(),
        Column.PREDICTION: pa.string(),
        Column.CONFIDENCE: pa.float32(),
        Column.JPEG: pa.binary(),
        Column.ATTENTION: pa.list_(pa.float32()),
        Column.ATTENTION_WIDTH: pa.int32(),
    }
)


@dataclass(frozen=True, kw_only=True)
class Thumbnail(Record):
    """A small JPEG of an image under `condition`, with its prediction and any flattened attention rollout.

    `attention_width` is the column count of the rollout, or None if it is square.
    """

    condition: str = map_to_key(Column.CONDITION)
    image_key: int = map_to_key(Column.IMAGE_KEY)
    name: str = map_to_key(Column.NAME)
    label: str = map_to_key(Column.LABEL)
    prediction: str = map_to_key(Column.PREDICTION)
    confidence: float = map_to_key(Column.CONFIDENCE)
    jpeg: bytes = map_to_key(Column.JPEG)
    attention: Sequence[float] | None = map_to_key(Column.ATTENTION, default=None)
    attention_width: int | None = map_to_key(Column.ATTENTION_WIDTH, default=None)

    @property
    def is_correct(self) -> bool:
        """Whether the prediction equals the label."""
        return self.prediction == self.label

    def with_attention(self, rollout: np.ndarray) -> Self:
        """Return a copy that holds `rollout` (rows, columns)."""
        height, width = rollout.shape
        return replace(self, attention=rollout.ravel().tolist(), attention_width=None if height == width else width)

    def get_attention_grid(self) -> np.ndarray:
        """Return the float32 rollout (rows, columns)."""
        assert self.attention is not None
        return np.array(self.attention, np.float32).reshape(-1, self.attention_width or math.isqrt(len(self.attention)))


def build_outcome_table(condition: str, columns: dict[Column, np.ndarray | pa.Array]) -> pa.Table:
    """Return the outcomes of `condition`. `columns` must include the image keys; absent columns are null."""
    row_count = len(columns[Column.IMAGE_KEY])
    columns = columns | {Column.CONDITION: dictionary_encode(np.zeros(row_count, np.int32), [condition])}
    arrays = [
        columns[field.name] if field.name in columns else pa.nulls(row_count, field.type) for field in _OUTCOME_SCHEMA
    ]
    return pa.table(arrays, schema=_OUTCOME_SCHEMA)


def dictionary_encode(indices: np.ndarray, dictionary: Sequence[str]) -> pa.Array:
    """Return the string column whose row i is `dictionary[indices[i]]`."""
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), pa.array(dictionary, pa.string()))


def get_column(table: pa.Table, column: Column) -> np.ndarray:
    """Return `column` of the outcome `table` as an array. A string column yields its dictionary indices."""
    array = table[column].combine_chunks()
    return (array.indices if pa.types.is_dictionary(array.type) else array).to_numpy(zero_copy_only=False)


def is_step_finished(audit_directory: Path, step: str) -> bool:
    """Return whether the results of `step` are stored in `audit_directory`."""
    return _get_outcomes_path(audit_directory, step).exists()


def write_step_results(
    audit_directory: Path, step: str, outcomes: Iterable[pa.Table], thumbnails: Sequence[Thumbnail]
) -> None:
    """Store the `outcomes` and `thumbnails` of `step` in `audit_directory`."""
    if thumbnails:
        rows = [thumbnail.to_dict() for thumbnail in sorted(thumbnails, key=lambda thumbnail: thumbnail.image_key)]
        thumbnail_table = pa.Table.from_pylist(rows, _THUMBNAIL_SCHEMA)
        if not any(thumbnail.attention_width for thumbnail in thumbnails):
            thumbnail_table = thumbnail_table.drop_columns([Column.ATTENTION_WIDTH])
        with write_atomically(_get_thumbnails_path(audit_directory, step)) as temporary_path:
            pq.write_table(thumbnail_table, temporary_path)
    # The outcomes are written last, because their file marks the step as finished.
    with (
        write_atomically(_get_outcomes_path(audit_directory, step)) as temporary_path,
        pq.ParquetWriter(temporary_path, _OUTCOME_SCHEMA) as writer,
    ):
        for table in outcomes:
            writer.write_table(table)


def read_outcomes(audit_directory: Path, steps: Iterable[str]) -> dict[str, pa.Table]:
    """Return the outcomes of `steps` by condition, with rows sorted by image key.

    Raises:
        InputError: If the file of a step is missing or corrupt.
    """
    tables_by_condition = defaultdict(list)
    for step in steps:
        path = _get_outcomes_path(audit_directory, step)
        try:
            file = pq.ParquetFile(path)
            row_groups = [file.read_row_group(index, use_threads=False) for index in range(file.num_row_groups)]
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path} is missing or corrupt ({error}). Delete it and run the audit again.") from None
        for row_group in row_groups:
            conditions = row_group[Column.CONDITION].cast(pa.string())
            for condition in pc.unique(conditions).to_pylist():
                tables_by_condition[condition].append(row_group.filter(pc.equal(conditions, condition)))
    return {
        condition: pa.concat_tables(tables).sort_by(Column.IMAGE_KEY)
        for condition, tables in tables_by_condition.items()
    }


def read_thumbnails(audit_directory: Path, steps: Iterable[str]) -> dict[str, list[Thumbnail]]:
    """Return the thumbnails of each of `steps` that stored any."""
    paths = {step: _get_thumbnails_path(audit_directory, step) for step in steps}
    return {
        step: list(map(Thumbnail.from_dict, pq.ParquetFile(path).read().to_pylist()))
        for step, path in paths.items()
        if path.is_file()
    }


def _get_outcomes_path(audit_directory: Path, step: str) -> Path:
    return audit_directory / "outcomes" / f"{step}.parquet"


def _get_thumbnails_path(audit_directory: Path, step: str) -> Path:
    return audit_directory / "pictures" / f"{step}.parquet"
