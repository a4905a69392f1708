"""resume.safetensors: the checkpoint from which an unfinished run resumes."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitproof.artifacts.record import Codec, Record, map_to_key
from vitproof.artifacts.run import ValidationScores
from vitproof.artifacts.storage import get_temporary_path, write_tensors
from vitproof.errors import InputError

CHECKPOINT_FILE = "resume.safetensors"

_MODEL_PREFIX = "objective/model."
_PATCH_HEAD_PREFIX = "objective/token_mixing.patch_head."
_EMA_PREFIX = "average/module."
_OPTIMIZER_PREFIX = "optimizer/"
_BEST_MODEL_PREFIX = "best/"
_TRAIN_STATE_KEY = "position"
_SCALER_KEY = "scaler"

_OPTIONAL_SCORES_CODEC = Codec(
    lambda scores: scores.to_dict() if scores else {},
    lambda content: ValidationScores.from_dict(content) if content else None,
)

StateDict = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class TrainState(Record):
    """The progress of a run.

    Attributes:
        step: Number of completed steps.
        training_seconds: Time spent in those steps, excluding validation.
        consecutive_skipped_steps: Number of most recent steps whose update was not finite.
        log_size_bytes: Size of metrics.jsonl at `step`.
        validation: Scores of the epoch whose weights will be saved, or None before the first validation.
    """

    step: int = map_to_key("step", default=0)
    training_seconds: float = map_to_key("seconds", default=0.0)
    consecutive_skipped_steps: int = map_to_key("skipped_in_a_row", default=0)
    log_size_bytes: int = map_to_key("log_bytes", default=0)
    validation: ValidationScores | None = map_to_key("validation", default=None, codec=_OPTIONAL_SCORES_CODEC)


@dataclass(frozen=True)
class StepState:
    """The state dictionaries that optimizer steps change. That of an unused component is empty."""

    model: StateDict
    patch_head: StateDict
    ema_model: StateDict
    optimizer: dict[int, StateDict]
    scaler: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """Everything that a resumed run restores. `best_model` is empty unless the recipe has `keep=best`."""

    train_state: TrainState
    step_state: StepState
    best_model: StateDict


def has_checkpoint(run_directory: Path) -> bool:
    """Return whether `run_directory` has a checkpoint."""
    return (run_directory / CHECKPOINT_FILE).exists()


def save_checkpoint(run_directory: Path, checkpoint: Checkpoint) -> None:
    """Replace the checkpoint in `run_directory` atomically."""
    step_state = checkpoint.step_state
    state_dicts = {
        _MODEL_PREFIX: step_state.model,
        _PATCH_HEAD_PREFIX: step_state.patch_head,
        _EMA_PREFIX: step_state.ema_model,
        _BEST_MODEL_PREFIX: checkpoint.best_model,
        **{f"{_OPTIMIZER_PREFIX}{index}/": state_dict for index, state_dict in step_state.optimizer.items()},
    }
    tensors = {prefix + key: tensor for prefix, state_dict in state_dicts.items() for key, tensor in state_dict.items()}
    metadata = {
        _TRAIN_STATE_KEY: json.dumps(checkpoint.train_state.to_dict()),
        _SCALER_KEY: json.dumps(step_state.scaler),
    }
    write_tensors(run_directory / CHECKPOINT_FILE, tensors, metadata)


def load_checkpoint(run_directory: Path) -> Checkpoint:
    """Read the checkpoint in `run_directory`.

    Raises:
        InputError: If the file is corrupt.
    """
    path = run_directory / CHECKPOINT_FILE
    try:
        with safe_open(path, "pt") as file:
            keys, metadata = file.keys(), file.metadata()
            tensors = {key: file.get_tensor(key).clone() for key in keys}
    except SafetensorError as error:
        raise InputError(f"{path} is corrupt ({error}). Delete it to restart the run from step 0.") from None
    optimizer_state: dict[int, StateDict] = defaultdict(dict)
    for key, tensor in _strip_key_prefix(tensors, _OPTIMIZER_PREFIX).items():
        parameter_index, name = key.split("/")
        optimizer_state[int(parameter_index)][name] = tensor
    step_state = StepState(
        model=_strip_key_prefix(tensors, _MODEL_PREFIX),
        patch_head=_strip_key_prefix(tensors, _PATCH_HEAD_PREFIX),
        ema_model=_strip_key_prefix(tensors, _EMA_PREFIX),
        optimizer=dict(optimizer_state),
        scaler=json.loads(metadata[_SCALER_KEY]),
    )
    train_state = TrainState.from_dict(json.loads(metadata[_TRAIN_STATE_KEY]))
    return Checkpoint(train_state, step_state, _strip_key_prefix(tensors, _BEST_MODEL_PREFIX))


def delete_checkpoint(run_directory: Path) -> None:
    """Delete the checkpoint in `run_directory`, and a partial one that a killed process left."""
    path = run_directory / CHECKPOINT_FILE
    path.unlink(missing_ok=True)
    get_temporary_path(path).unlink(missing_ok=True)


def _strip_key_prefix(tensors: StateDict, prefix: str) -> StateDict:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
