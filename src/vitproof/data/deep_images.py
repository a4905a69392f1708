"""The samples of images with more than 8 bits, and the range that their files state."""

import contextlib
import struct
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

MAX_UINT16 = 65535
_JPEG2000_CODESTREAM_START = b"\xff\x4f\xff\x51"
_JPEG2000_PRECISION_OFFSET = 42
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_SEPARATE_PLANES = 2


@dataclass(frozen=True)
class DeepSamples:
    """The unscaled samples of an image.

    Attributes:
        values: (H, W) gray, (H, W, 3) RGB or (H, W, 4) RGBA samples.
        max_value: The largest of `values`, without the alpha channel.
        stated_range: The value of full intensity according to the file, or None if the file does not state it.
    """

    values: np.ndarray
    max_value: float
    stated_range: int | None


def read_deep_samples(image: Image.Image, content: bytes) -> DeepSamples | None:
    """Return the samples of `image`, or None, without decoding it, if Pillow's 8 bits represent its whole range.

    Args:
        image: The opened image.
        content: The file that `image` was just opened from, or b"" if there is none.
    """
    is_gray = image.mode.startswith(("I", "F"))
    if not is_gray and (image.mode not in ("RGB", "RGBA") or _get_sample_bits(image, content) != 16):
        return None
    is_rescaled = image.format in ("PPM", "JPEG2000") and 0 < _get_sample_bits(image, content) < 16
    values = np.asarray(image) if is_gray else _read_color_samples(image, content)
    if values is None:
        return None
    color_values = values if is_gray else values[..., :3]
    max_value = float(color_values.max())
    stated_range = None
    if image.mode == "F":
        stated_range = 1
    elif is_rescaled:
        stated_range = MAX_UINT16
    elif isinstance(image, TiffImagePlugin.TiffImageFile):
        stated_range = _get_tiff_range(image, max_value)
    elif image.format == "PNG":
        stated_range = _get_png_range(content, color_values, max_value)
    return DeepSamples(values, max_value, stated_range)


def _get_sample_bits(image: Image.Image, content: bytes) -> int:
    """Return the bits per sample in the header of `content`, or 0 if unknown. A PPM's count is rounded down."""
    if not content:
        return 0
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))))
    if image.format == "PNG":
        return content[_PNG_BIT_DEPTH_OFFSET]
    if image.format == "JPEG2000":
        return (content[content.index(_JPEG2000_CODESTREAM_START) + _JPEG2000_PRECISION_OFFSET] & 0x7F) + 1
    if image.format == "PPM" and (tiles := getattr(image, "tile", None)):
        # Pillow passes maxval to its decoder, except for the raw decoder, which handles 255 and 65535.
        maxval = tiles[0].args[-1] if tiles[0].codec_name != "raw" else MAX_UINT16 if image.mode == "I" else 255
        return int(maxval + 1).bit_length() - 1
    return 0


def _read_color_samples(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Return the 16-bit samples of a color image, which Pillow reduces to 8 bits, or None if OpenCV cannot."""
    import cv2

    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES:
        # OpenCV misreads this layout, so only the high bytes are available.
        return np.asarray(image).astype(np.uint16) << 8
    values = None
    with contextlib.suppress(cv2.error):
        values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.shape[:-1] != (image.height, image.width):
        return None
    return values[..., [2, 1, 0, 3] if image.has_transparency_data and values.shape[2] == 4 else [2, 1, 0]]


def _get_tiff_range(image: TiffImagePlugin.TiffImageFile, max_value: float) -> int | None:
    """Return the smallest range of 8 to 15 bits that the tags state and `max_value` does not contradict."""
    tags = image.tag_v2
    candidates = [2 ** max(tags.get(ExifTags.Base.BitsPerSample, (16,))) - 1]
    for tag in (ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue):
        value = tags.get(tag)
        candidates += value if isinstance(value, tuple) else [value]
    # Some writers store each image's own maximum in these tags, which is no bit depth.
    return next((2**bits - 1 for bits in range(8, 16) if 2**bits - 1 in candidates and max_value < 2**bits), None)


def _get_png_range(content: bytes, values: np.ndarray, max_value: float) -> int | None:
    """Return the range that follows from the sBIT chunk, or None if there is none that states 8 to 15 bits."""
    offset, bits = 8, 16
    while offset + 8 < len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        if chunk_type == b"sBIT":
            bits = content[offset + 8]
        if chunk_type in (b"sBIT", b"IDAT"):
            break
        offset += length + 12
    if not 8 <= bits < 16:
        return None
    if max_value >= 2**bits:
        return MAX_UINT16
    # The standard requires samples scaled to 16 bits, but some cameras store them unscaled. In a dark image that
    # follows the standard, the low bits are zero or follow from the high bits.
    levels = values >> (16 - bits)
    is_scaled = (values == levels << (16 - bits)) | (np.abs(values - levels * (MAX_UINT16 / (2**bits - 1))) < 1)
    return MAX_UINT16 if is_scaled.all() else 2**bits - 1
