"""Measurement of the preprocessing that a transformers image processor applies.

The processors interpret keys such as `size` and `crop_pct` in different ways, so this measures their output.
"""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vitproof.config.image_size import ImageSize
from vitproof.models.metadata import ModelMetadata, compute_crop_pct
from vitproof.models.timm_models import parse_data_config

_HEIGHT, _WIDTH = 768, 1024
# In units of the range from black to white. Rounding to 8 bits alone gives 0.002.
_MAX_RAMP_ERROR = 0.01
_SCALE_TOLERANCE = 0.02
_DITHER_AMPLITUDE, _DITHER_PERIOD_COUNT = 4, 13
_RAMP_RANGE = 255 - 2 * _DITHER_AMPLITUDE
_DECIMAL_COUNT = 6


class ProcessorMeasurement(NamedTuple):
    """The preprocessing of an image processor, in RGB order, and whether its output is in BGR order."""

    metadata: ModelMetadata
    flips_channels: bool


def measure_processor(processor: Any) -> ProcessorMeasurement:
    """Return what `processor` does to an image. The metadata is empty unless it is a resize, a crop and a scaling."""
    if data_config := getattr(processor, "data_config", None):  # TimmWrapperImageProcessor applies timm's transform.
        preprocessing = parse_data_config(data_config, type(processor).__name__)
        return ProcessorMeasurement(ModelMetadata.from_preprocessing(preprocessing), False)

    def process(pixels: Any) -> np.ndarray:
        image = Image.fromarray(np.broadcast_to(pixels, (_HEIGHT, _WIDTH, 3)).round().astype(np.uint8))
        return processor(image, return_tensors="pt").get("pixel_values", np.zeros(1))[0].__array__().astype(np.float64)

    unsupported = ProcessorMeasurement(
        ModelMetadata(hint=f"Its {type(processor).__name__} does more than resize, crop and normalize."), False
    )
    black, white, red = process(np.zeros(3)), process(np.full(3, 255)), process(np.array([255, 0, 0]))
    if black.ndim != 3 or len(black) != 3:
        return unsupported
    size = ImageSize(*black.shape[1:])
    flips_channels = bool(np.array_equal(red[0], black[0]))
    order = slice(None, None, -1 if flips_channels else 1)
    offset, scale = (array[order, size.height // 2, size.width // 2] for array in (black, white - black))

    # Each pixel of a ramp holds its position in the image, so the slope in the output is the visible fraction.
    rows, columns = np.meshgrid(np.linspace(0, 1, _HEIGHT), np.linspace(0, 1, _WIDTH), indexing="ij")
    pixels = np.stack([_create_ramp(rows, columns), _create_ramp(columns, rows), rows], axis=2)
    levels = 255 * (process(pixels)[order] - offset[:, None, None]) / scale[:, None, None]
    ramps = (levels - _DITHER_AMPLITUDE) / _RAMP_RANGE
    resized_lengths = []
    for profile, source_length in ((ramps[0].mean(axis=1), _HEIGHT), (ramps[1].mean(axis=0), _WIDTH)):
        positions = np.arange(len(profile))
        slope, intercept = np.polyfit(positions, profile, 1)
        is_linear = np.abs(profile - slope * positions - intercept).max() < _MAX_RAMP_ERROR
        if not (is_linear and slope > 0 and abs(profile.mean() - 0.5) < _MAX_RAMP_ERROR + slope):
            return unsupported
        resized_lengths.append(source_length / (source_length - 1) / slope)

    height, width = resized_lengths
    keeps_aspect_ratio = size.is_square and abs(width / height * _HEIGHT / _WIDTH - 1) < _SCALE_TOLERANCE
    resize_size = ImageSize(round(height), round(height if keeps_aspect_ratio or size.is_square else width))
    crop_pct = compute_crop_pct(size, resize_size)
    if crop_pct is None or not (keeps_aspect_ratio or abs(resize_size.width / width - 1) < _SCALE_TOLERANCE):
        return unsupported
    metadata = ModelMetadata(
        size=size,
        mean=tuple((-offset / scale + 0).round(_DECIMAL_COUNT).tolist()),
        std=tuple((1 / scale).round(_DECIMAL_COUNT).tolist()),
        interpolation=Image.Resampling(int(processor.resample)).name.lower(),
        crop_pct=crop_pct,
        crop_mode="center" if keeps_aspect_ratio else "squash",
        floors_crop_offset=True,
    )
    return ProcessorMeasurement(metadata, flips_channels)


def _create_ramp(positions: np.ndarray, cross_positions: np.ndarray) -> np.ndarray:
    """Return pixel values that rise with `positions`. A wave along `cross_positions` averages out their rounding."""
    wave = np.sin(2 * np.pi * _DITHER_PERIOD_COUNT * cross_positions)
    return _RAMP_RANGE * positions + _DITHER_AMPLITUDE * (1 + wave)
