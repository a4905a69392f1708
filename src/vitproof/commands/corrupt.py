"""The `corrupt` command, which writes corrupted copies of a dataset."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from timm.data import DEFAULT_CROP_PCT, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.v2.functional import to_pil_image

from vitproof.artifacts.manifests import build_corrupt_manifest
from vitproof.artifacts.output_directory import check_output_directory, lock_output_directory
from vitproof.artifacts.storage import write_atomically
from vitproof.auditing.corrupter import DatasetCorrupter
from vitproof.config.fields import apply_overrides
from vitproof.config.image_size import ImageSize
from vitproof.config.schema import CorruptConfig, RuntimeConfig
from vitproof.corruptions import NAMES, SEVERITIES
from vitproof.data.image_set import ImageSet
from vitproof.data.loading import EvalBatchDataset, load_eval_batches, split_into_batches
from vitproof.data.scanning import scan_image_sets
from vitproof.data.similarity.descriptors import format_source_tag
from vitproof.data.sources import DataSource, get_evaluation_split, open_source
from vitproof.data.splitting import subsample_stratified
from vitproof.errors import InputError, format_suggestions
from vitproof.preprocessing import Preprocessing
from vitproof.runtime.console import show_progress
from vitproof.runtime.device import DeviceContext

logger = logging.getLogger(__name__)

# The short side is resized to 256 px, and the central 224 px are cropped.
_IMAGENET_C_TRANSFORM = Preprocessing(
    ImageSize(224, 224), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, "bilinear", DEFAULT_CROP_PCT, "center"
)
_BATCH_SIZE = 32
_PREVIEW_TILE_AREA = 224**2
_MAX_STEM_LENGTH = 50

type _Condition = tuple[str, int]
"""A corruption and a severity."""


def corrupt(data: DataSource, out: str | os.PathLike[str], **settings: Any) -> Path:
    """Write corrupted copies of a dataset to `out/<corruption>/<severity>/<class>/`, the layout of ImageNet-C.

    Args:
        data: The images: a path, a dataset name, or a `Dataset` of (image, label) pairs.
        out: The output directory. It must be new, empty, or the output of the same call.
        **settings: Settings such as `corruptions=["fog"]`, `severities=[1, 5]` or `limit=100`. With `preview=True`,
            one contact sheet is written instead. With `whole_image=False`, the copies are center crops.

    Returns:
        `out`, or the path of the contact sheet.

    Raises:
        InputError: If an argument, a setting or an image is invalid, or a class name is not a valid directory name.
    """
    output_directory, config = Path(out).expanduser(), apply_overrides(CorruptConfig(), settings)
    corruptions, severities = config.corruptions or NAMES, sorted(set(config.severities)) or SEVERITIES
    for corruption in corruptions:
        if corruption not in NAMES:
            raise InputError(f"Unknown corruption '{corruption}'.{format_suggestions(corruption, NAMES)}")
    check_output_directory(output_directory, "corrupt")
    device_context = DeviceContext.from_config(RuntimeConfig(device=config.device, workers=config.workers))
    images = subsample_stratified(get_evaluation_split(open_source(data)), 1 if config.preview else config.limit)
    for class_name in () if config.preview else images.class_names:
        if re.search(r"^\.(?!\d)|[/\\\0]", class_name):
            raise InputError(f"Class '{class_name}' is not a valid directory name. Rename it.")
    (images,) = scan_image_sets([images], config.skip_unreadable)
    corrupter = DatasetCorrupter.from_config(config, images, config.seed)
    index_batches = split_into_batches(np.arange(len(images)), _BATCH_SIZE)
    preprocessing = _IMAGENET_C_TRANSFORM.with_whole_image() if config.whole_image else _IMAGENET_C_TRANSFORM
    if config.image_size:
        preprocessing = preprocessing.with_size(ImageSize.parse(config.image_size))
    dataset = EvalBatchDataset(images, index_batches, [corrupter.get_input_transform(preprocessing)])
    conditions = [(corruption, severity) for corruption in corruptions for severity in severities]
    with lock_output_directory(output_directory, build_corrupt_manifest(config, images.compute_fingerprint())):
        if config.preview:
            preview_path = output_directory / "preview.png"
            _write_preview(preview_path, dataset, conditions, corrupter, column_count=len(severities))
            logger.info("Wrote %s", preview_path)
            return preview_path
        _write_corrupted_images(output_directory, dataset, conditions, corrupter, device_context)
    file_count = len(images) * len(conditions)
    logger.info(f"Wrote {file_count:,} images to {output_directory}, with the {corrupter.profile} profile.")
    return output_directory


def _write_corrupted_images(
    output_directory: Path,
    dataset: EvalBatchDataset,
    conditions: list[_Condition],
    corrupter: DatasetCorrupter,
    device_context: DeviceContext,
) -> None:
    images, suffix = dataset.images, ".png" if corrupter.jpeg_quality is None else ".JPEG"
    with device_context.activate(), show_progress("corrupting", len(images)) as advance:
        for indices, batch in zip(dataset.index_batches, load_eval_batches(dataset, device_context), strict=True):
            for corruption, severity in conditions:
                corrupted_batch = corrupter.corrupt_images(batch, images.content_hashes[indices], corruption, severity)
                for index, image in zip(indices.tolist(), corrupted_batch.cpu(), strict=True):
                    path = output_directory / corruption / str(severity) / (_get_output_stem(images, index) + suffix)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(corrupter.encode_image(image, format_source_tag(images.descriptors[index])))
            advance(len(indices))


def _get_output_stem(images: ImageSet, index: int) -> str:
    """Return "<class>/<index>-<stem>". The index distinguishes files of the same name from different subdirectories."""
    stem = re.sub(r"[^\w-]", "_", Path(images.get_name(index)).stem)[:_MAX_STEM_LENGTH]
    return f"{images.class_names[images.labels[index]]}/{index:06}-{stem}"


def _write_preview(
    path: Path, dataset: EvalBatchDataset, conditions: list[_Condition], corrupter: DatasetCorrupter, column_count: int
) -> None:
    """Write a contact sheet of the single image of `dataset` under each of `conditions`."""
    (batch,), (height, width) = dataset[0], dataset.transforms[0].size.scale_to_area(_PREVIEW_TILE_AREA)
    sheet = Image.new("RGB", (column_count * width, len(conditions) // column_count * height))
    for index, (corruption, severity) in enumerate(conditions):
        corrupted_batch = corrupter.corrupt_images(batch, dataset.images.content_hashes, corruption, severity)
        tile = to_pil_image(corrupter.apply_encoding_loss(corrupted_batch)[0])
        tile = tile.resize((width, height), Image.Resampling.NEAREST)
        ImageDraw.Draw(tile).text((4, 2), f"{corruption} {severity}", font_size=14, stroke_width=2, stroke_fill="black")
        sheet.paste(tile, (index % column_count * width, index // column_count * height))
    with write_atomically(path) as temporary_path:
        sheet.save(temporary_path, "PNG")
