"""Logging of training metrics to metrics.jsonl, and optionally to TensorBoard."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from vitproof.artifacts import training_log
from vitproof.artifacts.checkpoint import TrainState
from vitproof.artifacts.run import ValidationScores
from vitproof.errors import InputError
from vitproof.runtime import distributed


def require_tensorboard() -> None:
    """Raise InputError if the tensorboard package is not installed."""
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("tensorboard=true requires the tensorboard package: pip install tensorboard")


class MetricsLogger:
    """Appends to the log in `run_directory` from `state`, discarding any later entries. Only rank 0 writes."""

    def __init__(self, run_directory: Path, state: TrainState, use_tensorboard: bool) -> None:
        is_main_process = distributed.get_rank() == 0
        self._file = (run_directory / training_log.TRAINING_LOG_FILE if is_main_process else Path(os.devnull)).open(
            "ab"
        )
        self._summary_writer = None
        if not is_main_process:
            return
        self._file.truncate(state.log_size_bytes)
        if use_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._summary_writer = SummaryWriter(str(run_directory / "tensorboard"), purge_step=state.step + 1)

    def log_step(
        self, step: int, epoch: float, scalars: Mapping[str, float], learning_rate: float, was_skipped: bool
    ) -> None:
        """Log the `scalars` and `learning_rate` of `step`, and whether its update was skipped."""
        scalars = {**scalars, training_log.LEARNING_RATE_KEY: learning_rate}
        self._write_scalars(step, epoch, scalars | ({training_log.SKIPPED_KEY: True} if was_skipped else {}))

    def log_validation(self, step: int, scores: ValidationScores) -> None:
        """Log the validation `scores` after `step`."""
        scalars = {training_log.VAL_TOP1_KEY: scores.top1, training_log.VAL_LOSS_KEY: scores.loss}
        self._write_scalars(step, scores.epoch, scalars)

    def flush(self) -> int:
        """Sync the log to disk, and return its size in bytes."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Close the log and the TensorBoard writer."""
        self._file.close()
        if self._summary_writer is not None:
            self._summary_writer.close()

    def _write_scalars(self, step: int, epoch: float, scalars: Mapping[str, float]) -> None:
        self._file.write(training_log.encode_log_line(step, epoch, scalars))
        self._file.flush()
        if self._summary_writer is not None:
            for name, value in scalars.items():
                self._summary_writer.add_scalar(name, value, step)
