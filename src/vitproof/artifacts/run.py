"""A run directory: run.json, the resolved recipe, and the content hashes of the run's images."""

import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from vitproof.artifacts.model import CONFIG_FILE, WEIGHTS_FILE
from vitproof.artifacts.record import Codec, Record, map_to_key
from vitproof.artifacts.storage import read_json, write_atomically, write_json, write_text
from vitproof.artifacts.training_log import TRAINING_LOG_FILE, TrainingCurve
from vitproof.config.fields import apply_overrides, create_legacy_config, get_setting_specs, replace_values
from vitproof.config.identity import get_run_identity
from vitproof.config.schema import Recipe
from vitproof.config.yaml_io import format_yaml, read_yaml
from vitproof.errors import InputError, format_truncated_list

RUN_SUMMARY_FILE = "run.json"
RECIPE_FILE = "recipe.yaml"
CONTENT_HASHES_FILE = "images.npz"


def _decode_recipe(settings: dict[str, Any]) -> Recipe:
    if unknown_keys := settings.keys() - get_setting_specs(Recipe).keys():
        raise InputError(
            f"The run has unknown settings: {format_truncated_list(sorted(unknown_keys))}. Upgrade vitproof."
        )
    return replace_values(create_legacy_config(Recipe), settings)


RECIPE_CODEC = Codec(get_run_identity, _decode_recipe)
"""Stores a recipe by dotted key. A setting that is absent from the stored form has its legacy default."""


@dataclass(frozen=True, kw_only=True)
class ValidationScores(Record):
    """The top-1 accuracy and mean cross-entropy on the validation set at `epoch`."""

    top1: float = map_to_key("top1")
    loss: float = map_to_key("loss")
    epoch: float = map_to_key("epoch")


@dataclass(frozen=True, kw_only=True)
class TrainingDataRecord(Record):
    """The images of a run. `source_fingerprint` identifies the set from which validation images were held out."""

    origin: str = map_to_key("origin")
    train_fingerprint: str = map_to_key("fingerprint")
    train_image_count: int = map_to_key("training_images")
    val_image_count: int = map_to_key("validation_images")
    leaked_val_image_count: int = map_to_key("validation_images_trained_on")
    skipped_images: tuple[str, ...] = map_to_key("skipped")
    source_fingerprint: str | None = map_to_key("split_from")
    group_source: str | None = map_to_key("grouped_by", default=None)
    val_group_count: int | None = map_to_key("validation_groups", default=None, omit_default=True)


@dataclass(frozen=True, kw_only=True)
class TrialRecord(Record):
    """One trial of a search. `validation` is None if the trial diverged."""

    overrides: dict[str, str] = map_to_key("settings")
    validation: ValidationScores | None = map_to_key("validation")


@dataclass(frozen=True, kw_only=True)
class SearchRecord(Record):
    """The trials of a search, and the overrides of the best one."""

    best_overrides: dict[str, str] = map_to_key("chosen")
    trials: list[TrialRecord] = map_to_key("trials")


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """The content of run.json. The copy in an audit also has `curves`."""

    recipe_name: str = map_to_key("recipe")
    seed: int = map_to_key("seed")
    recipe: Recipe = map_to_key("settings", codec=RECIPE_CODEC)
    loss_weights: dict[str, float] = map_to_key("loss_weights")
    diversity_preset: str = map_to_key("diversity_preset")
    device_description: str = map_to_key("hardware")
    step_count: int = map_to_key("steps")
    training_seconds: float = map_to_key("seconds")
    validation: ValidationScores = map_to_key("validation")
    data: TrainingDataRecord = map_to_key("data")
    search: SearchRecord | None = map_to_key("search", default=None, omit_default=True)
    curves: dict[str, TrainingCurve] | None = map_to_key("curves", default=None, omit_default=True)

    @property
    def was_selected_on_validation(self) -> bool:
        """Whether validation scores selected the run's settings or its epoch."""
        return self.search is not None or self.recipe.keep == "best"


class ContentHashes(NamedTuple):
    """The uint64 content hashes of a run's images. `trained` includes those of the run that initialized it."""

    trained: np.ndarray
    held_out: np.ndarray
    validated: np.ndarray


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, so it can be passed wherever a model is expected.

    Attributes:
        directory: The run directory.
        summary: The content of run.json.
    """

    directory: Path
    summary: dict[str, Any]
    record: RunRecord = field(repr=False)

    @classmethod
    def find(cls, directory: Path | None) -> Self | None:
        """Return the finished run in `directory`, or None if there is none.

        Raises:
            InputError: If its run.json is corrupt, or has a newer format or an unknown setting.
        """
        if directory is None or not (directory / RUN_SUMMARY_FILE).is_file():
            return None
        return cls(directory, *read_json(directory / RUN_SUMMARY_FILE, RunRecord))

    @classmethod
    def write(cls, directory: Path, record: RunRecord) -> Self:
        """Write `record` to run.json, which marks the run in `directory` as finished."""
        summary = write_json(directory / RUN_SUMMARY_FILE, record)
        return cls(directory, summary, RunRecord.from_dict(summary))

    def __fspath__(self) -> str:
        return str(self.directory)


def read_content_hashes(run_directory: Path) -> ContentHashes:
    """Read images.npz in `run_directory`, and raise InputError if it is corrupt."""
    path = run_directory / CONTENT_HASHES_FILE
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return ContentHashes(trained=arrays["trained"], held_out=arrays["held_out"], validated=arrays["validated"])
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is corrupt ({error}). Restore the file, or train the run again.") from None


def write_content_hashes(run_directory: Path, hashes: ContentHashes) -> None:
    """Write `hashes` to images.npz in `run_directory`."""
    with write_atomically(run_directory / CONTENT_HASHES_FILE) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, trained=hashes.trained, held_out=hashes.held_out, validated=hashes.validated)


def write_recipe(run_directory: Path, recipe: Recipe) -> None:
    """Write every setting of `recipe` to recipe.yaml in `run_directory`."""
    write_text(run_directory / RECIPE_FILE, format_yaml(recipe))


def read_recipe(run_directory: Path) -> Recipe:
    """Read recipe.yaml in `run_directory`, independently of what its recipe name means in this version."""
    return apply_overrides(create_legacy_config(Recipe), read_yaml(run_directory / RECIPE_FILE))


def get_trial_directory(run_directory: Path, trial_number: int) -> Path:
    """Return the run directory of a search trial. `trial_number` starts at 1."""
    return run_directory / "search" / str(trial_number)


def copy_run_files(source_directory: Path, destination_directory: Path) -> None:
    """Copy the model, recipe, log and content hashes of a run, but not its run.json or manifest."""
    for name in (WEIGHTS_FILE, CONFIG_FILE, RECIPE_FILE, TRAINING_LOG_FILE, CONTENT_HASHES_FILE):
        with write_atomically(destination_directory / name) as temporary_path:
            shutil.copyfile(source_directory / name, temporary_path)
