"""The hashes by which a model recognizes its training images, stored in the metadata of its weights."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from vitproof.artifacts.model import WEIGHTS_FILE
from vitproof.artifacts.run import CONTENT_HASHES_FILE, Run, read_content_hashes
from vitproof.errors import InputError

METADATA_KEY = "vitproof_training_images"
PERCEPTUAL_HASH_BYTES = 19


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """The images on which a model was trained, in every stage. No image can be reconstructed from the hashes.

    Attributes:
        content_hashes: (N,) uint64 hashes of the training images, and of other splits' images in their groups.
        perceptual_hashes: (M, 19) uint8 perceptual hashes of the training images. A run of version 0.2 has none.
        exempt_hashes: (K,) uint64 content hashes of the images that the split held out. They are scored even if they
            resemble a training image, as in a class that had to be split by image.
        bit_depth: The depth by which deep training images were scaled, or None if there were none.
        source_fingerprint: Fingerprint of the set from which `exempt_hashes` were held out, if there is one.
    """

    content_hashes: np.ndarray
    perceptual_hashes: np.ndarray
    exempt_hashes: np.ndarray
    bit_depth: int | None
    source_fingerprint: str | None = None

    def merge(self, previous_stage: Self | None) -> Self:
        """Return the images of this stage of training together with those of `previous_stage`."""
        if previous_stage is None:
            return self
        return type(self)(
            np.union1d(self.content_hashes, previous_stage.content_hashes),
            np.unique(np.concatenate([self.perceptual_hashes, previous_stage.perceptual_hashes]), axis=0),
            self.exempt_hashes,
            self.bit_depth or previous_stage.bit_depth,
            self.source_fingerprint,
        )


def encode_weights_metadata(training_images: TrainingImages | None) -> dict[str, str]:
    """Return the string metadata that stores `training_images` with a model's weights."""
    if training_images is None:
        return {}
    # Sorted separately, so that the arrays reveal neither the order of the files nor which hashes belong together.
    arrays = {
        "trained": np.unique(training_images.content_hashes),
        "perceptual": np.unique(training_images.perceptual_hashes, axis=0),
        "exempt": np.unique(training_images.exempt_hashes),
        "bit_depth": np.array([training_images.bit_depth or 0], np.uint8),
    }
    if training_images.source_fingerprint:
        arrays["split_from"] = np.frombuffer(training_images.source_fingerprint.encode(), np.uint8)
    return {METADATA_KEY: base64.b64encode(save(arrays)).decode()}


def read_training_images(weights_path: Path) -> TrainingImages | None:
    """Return the training images of the model in the safetensors file `weights_path`, if it records them.

    Raises:
        InputError: If the record is corrupt.
    """
    with safe_open(weights_path, "np") as file:
        metadata = file.metadata() or {}
    is_in_run = weights_path.name == WEIGHTS_FILE and weights_path.with_name(CONTENT_HASHES_FILE).is_file()
    if METADATA_KEY not in metadata and is_in_run:
        return _read_legacy_run(weights_path.parent)
    return decode_weights_metadata(metadata, weights_path)


def decode_weights_metadata(metadata: Mapping[str, str], weights_path: Path) -> TrainingImages | None:
    """Return the training images in the `metadata` of the file `weights_path`. Raise InputError if it is corrupt."""
    if (text := metadata.get(METADATA_KEY)) is None:
        return None
    try:
        arrays = load(base64.b64decode(text))
        perceptual_hashes = arrays["perceptual"].reshape(-1, PERCEPTUAL_HASH_BYTES)
        bit_depth = int(arrays["bit_depth"][0]) or None
        source_fingerprint = arrays["split_from"].tobytes().decode() if "split_from" in arrays else None
        return TrainingImages(arrays["trained"], perceptual_hashes, arrays["exempt"], bit_depth, source_fingerprint)
    except (ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"{weights_path} has corrupt {METADATA_KEY} metadata ({error}). Restore the file.") from None


def _read_legacy_run(run_directory: Path) -> TrainingImages:
    """Read the record of a run of version 0.2, which stored only content hashes and scaled deep images by 16 bits."""
    hashes, run = read_content_hashes(run_directory), Run.find(run_directory)
    perceptual_hashes = np.empty((0, PERCEPTUAL_HASH_BYTES), np.uint8)
    source_fingerprint = run.record.data.source_fingerprint if run else None
    return TrainingImages(hashes.trained, perceptual_hashes, hashes.held_out, 16, source_fingerprint)
