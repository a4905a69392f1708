"""The table of the classes with the lowest accuracy."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from vitproof.analysis.image_selection import select_scored_rows
from vitproof.artifacts.audit import Audit
from vitproof.artifacts.outcomes import SHIFT_STEP_PREFIX, AuditStep, Column
from vitproof.artifacts.scored_images import read_scored_images

_MAX_LISTED_CLASSES = 10
# The deficit of a class with this many images is shrunk by half.
_SHRINKAGE_IMAGE_COUNT = 5


class ClassScore(NamedTuple):
    """The accuracy of one class on one dataset, and its number of distinct images."""

    accuracy: float
    image_count: int


class ClassTable(NamedTuple):
    """For each class name in `rows`, its score on each of `dataset_names`, or None if it has no images there."""

    dataset_names: list[str]
    rows: dict[str, list[ClassScore | None]]


def find_least_accurate_classes(audit: Audit) -> ClassTable:
    """Return the classes of the clean set with the largest mean deficit on the clean, corrupted and shift sets.

    The first dataset of the result is the clean set.
    """
    protocol = audit.record.protocol
    steps = [
        step
        for step in protocol.finished_steps
        if step in (AuditStep.CLEAN, AuditStep.CORRUPTION) or step.startswith(SHIFT_STEP_PREFIX)
    ]
    tables_by_dataset = defaultdict(list)
    outcomes = select_scored_rows(audit.read_outcomes(*steps), read_scored_images(audit.directory))
    for condition, table in outcomes.items():
        if condition.startswith("corruption/"):
            tables_by_dataset["corrupted"].append(table)
        elif condition in protocol.datasets:
            tables_by_dataset[condition].append(table)
    scores_by_dataset = {name: _score_classes(tables) for name, tables in tables_by_dataset.items()}

    deficits = defaultdict(list)
    for scores in scores_by_dataset.values():
        mean_accuracy = fmean(score.accuracy for score in scores.values())
        for class_name, score in scores.items():
            shrinkage = score.image_count / (score.image_count + _SHRINKAGE_IMAGE_COUNT)
            deficits[class_name].append((mean_accuracy - score.accuracy) * shrinkage)
    class_names = sorted(scores_by_dataset["clean"], key=lambda name: -fmean(deficits[name]))[:_MAX_LISTED_CLASSES]
    return ClassTable(
        [name.removeprefix("shift/") for name in scores_by_dataset],
        {name: [scores.get(name) for scores in scores_by_dataset.values()] for name in class_names},
    )


def _score_classes(tables: list[pa.Table]) -> dict[str, ClassScore]:
    columns = [Column.LABEL, Column.IMAGE_KEY, Column.CORRECT]
    table = pa.concat_tables(table.select(columns) for table in tables).unify_dictionaries()
    aggregations = [(Column.CORRECT, "mean"), (Column.IMAGE_KEY, "count_distinct")]
    return {
        row[Column.LABEL]: ClassScore(row[f"{Column.CORRECT}_mean"], row[f"{Column.IMAGE_KEY}_count_distinct"])
        for row in table.group_by(Column.LABEL, use_threads=False).aggregate(aggregations).to_pylist()
    }
