"""metrics.jsonl: one line per optimizer step, and one per validation."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitproof.artifacts.record import Record, map_to_key

TRAINING_LOG_FILE = "metrics.jsonl"

# The keys of the logged scalars. Each loss term is also logged, under its name in the objective's output.
LOSS_KEY = "loss"
GRADIENT_NORM_KEY = "gradient_norm"
LEARNING_RATE_KEY = "lr"
SKIPPED_KEY = "skipped"
VAL_TOP1_KEY = "val_top1"
VAL_LOSS_KEY = "val_loss"

_STEP_KEY = "step"
_EPOCH_KEY = "epoch"
_MAX_CURVE_POINTS = 60


@dataclass(frozen=True, kw_only=True)
class TrainingCurve(Record):
    """The `values` of one logged scalar at `epochs`."""

    epochs: list[float] = map_to_key("epoch")
    values: list[float] = map_to_key("value")


def encode_log_line(step: int, epoch: float, scalars: Mapping[str, float]) -> bytes:
    """Return the line that logs `scalars` at `step` and `epoch`. A non-finite value is stored as null."""
    values = {key: value if math.isfinite(value) else None for key, value in scalars.items()}
    return json.dumps({_STEP_KEY: step, _EPOCH_KEY: round(epoch, 5), **values}).encode() + b"\n"


def read_training_curves(run_directory: Path) -> dict[str, TrainingCurve]:
    """Return the curve of each scalar logged in `run_directory`, downsampled by averaging consecutive points."""
    points_by_key = defaultdict(list)
    with (run_directory / TRAINING_LOG_FILE).open() as lines:
        for entry in map(json.loads, lines):
            for key, value in entry.items():
                if key not in (_STEP_KEY, _EPOCH_KEY, SKIPPED_KEY) and value is not None:
                    points_by_key[key].append((entry[_EPOCH_KEY], value))
    curves = {}
    for key, points in points_by_key.items():
        chunks = np.array_split(np.array(points), min(_MAX_CURVE_POINTS, len(points)))
        epochs, values = np.array([chunk.mean(axis=0) for chunk in chunks]).T.tolist()
        curves[key] = TrainingCurve(epochs=epochs, values=values)
    return curves
