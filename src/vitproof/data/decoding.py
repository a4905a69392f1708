"""Decoding of image files to RGB, with EXIF orientation, ICC profile and transparency applied."""

import contextlib
import functools
import io
import struct
import warnings
from pathlib import Path

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageCms, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from vitproof.data.deep_images import MAX_UINT16, DeepSamples, read_deep_samples

MAX_PIXELS = 256_000_000
# Resizing the shorter side to 256 pixels takes 130 MB at this ratio.
MAX_ASPECT_RATIO = 500
BIT_DEPTHS = (8, 10, 12, 14, 16)
_DECODER_VERSION = 2
_EXTENSIONS = "jpg jpeg jfif png webp avif bmp gif tif tiff heic heif ppm pgm jp2"
IMAGE_SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())
_HEIF_SIGNATURES = (b"ftypheic", b"ftypheix", b"ftypmif1")
_DEEP_FORMAT_SIGNATURES = (b"\x89PNG", b"II", b"MM", b"P", b"\xff\x4f", b"\0\0\0\x0cjP")
_TIFF_REDUCED_OR_MASK_FLAGS = 0b101
_TIFF_MIN_IS_WHITE = 0
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's default limit rejects a 200-megapixel phone image. `open_image` enforces MAX_PIXELS instead.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# An allowlist, because some of Pillow's other plugins pass the file to an external program.
_ALLOWED_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000"]
with contextlib.suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _ALLOWED_FORMATS.append("HEIF")

type RawImage = bytes | Image.Image
"""The content of an image file, or an image that is already in memory."""


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message is the reason, which callers append to the image's name."""


def get_decoder_signature() -> str:
    """Return the versions, formats and limits that determine whether and how a given file is decoded."""
    return (
        f"decoder {_DECODER_VERSION}, Pillow {PIL.__version__}: {' '.join(_ALLOWED_FORMATS)}, "
        f"up to {MAX_PIXELS} pixels and {MAX_ASPECT_RATIO}:1"
    )


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix or the header of a supported image format."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_ALLOWED_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def open_image(raw_image: RawImage) -> Image.Image:
    """Parse the header of `raw_image` without decoding its pixels. Return a PIL image unchanged.

    Raises:
        UnreadableImageError: If the format is unsupported, the file has several pages, or the image exceeds
            `MAX_PIXELS` or `MAX_ASPECT_RATIO`.
    """
    image = raw_image if isinstance(raw_image, Image.Image) else _open_file(raw_image)
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise UnreadableImageError(
            f"{image.width} x {image.height} pixels exceeds the aspect ratio limit of {MAX_ASPECT_RATIO}:1"
        )
    return image


def _open_file(content: bytes) -> Image.Image:
    size_error = UnreadableImageError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    try:
        image = Image.open(io.BytesIO(content), formats=_ALLOWED_FORMATS)
    except Image.DecompressionBombError:
        raise size_error from None
    except UnidentifiedImageError:
        if content[4:12] in _HEIF_SIGNATURES and "HEIF" not in _ALLOWED_FORMATS:
            raise UnreadableImageError("HEIC requires a decoder: pip install pillow-heif") from None
        raise UnreadableImageError("not an image" if content else "empty file") from None
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        image.seek(_find_tiff_page(content))
    if image.width * image.height > MAX_PIXELS:
        raise size_error
    return image


def _find_tiff_page(content: bytes) -> int:
    """Return the frame index of a TIFF's only page, ignoring its thumbnails, pyramid levels and masks."""
    pages: list[tuple[int, tuple[int, int]]] = []
    # Viewers also show a file whose later frames are corrupt or of an unsupported type.
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError, KeyError):
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(content))
        for index, _ in enumerate(ImageSequence.Iterator(image)):
            is_flagged = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_REDUCED_OR_MASK_FLAGS
            is_reduced = pages and all(3 * size <= 2 * full for size, full in zip(image.size, pages[0][1], strict=True))
            if not (is_flagged or is_reduced):
                pages.append((index, image.size))
            if len(pages) > 1:
                raise UnreadableImageError("multi-page TIFF; save each page as a separate file")
    return pages[0][0] if pages else 0


def measure_bit_depth(raw_image: RawImage) -> int:
    """Return the smallest of `BIT_DEPTHS` that holds the values of a deep integer image with no stated depth.

    Return 0 for every other image. The maximum over a dataset is the `bit_depth` for `decode_image`.
    """
    if isinstance(raw_image, bytes) and not raw_image.startswith(_DEEP_FORMAT_SIGNATURES):
        return 0
    samples = read_deep_samples(open_image(raw_image), raw_image if isinstance(raw_image, bytes) else b"")
    if samples is None or samples.stated_range:
        return 0
    return next((bits for bits in BIT_DEPTHS if samples.max_value < 2**bits), BIT_DEPTHS[-1])


def decode_image(
    raw_image: RawImage, min_size: int, use_reference_decoding: bool = False, bit_depth: int = 16
) -> Image.Image:
    """Decode `raw_image` to 8-bit sRGB, apply its EXIF orientation, and composite any transparency on white.

    Args:
        raw_image: The image to decode.
        min_size: A JPEG is decoded at the smallest scale at which its width and height are at least `min_size`.
        use_reference_decoding: Match the benchmarks' reference code: decode at full scale, and ignore the EXIF
            orientation and the ICC profile.
        bit_depth: The significant bits of an integer image of more than 8 bits whose file does not state them.
            Larger values are clipped.

    Raises:
        UnreadableImageError: If the format, the size or the range of pixel values is unsupported.
    """
    image = open_image(raw_image)
    if use_reference_decoding:
        return image.convert("RGB")
    image.draft(None, (min_size, min_size))
    samples = read_deep_samples(image, raw_image if isinstance(raw_image, bytes) else b"")
    source_image = image
    if samples is None:
        image.load()
    else:
        image = _convert_to_uint8(image, samples, bit_depth)
    if (transpose := _get_exif_transpose(source_image)) is not None:
        image = image.transpose(transpose)
    icc_profile = source_image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if icc_profile and (srgb_transform := _build_srgb_transform(icc_profile, image.mode)):
        image = srgb_transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes the decoded pixels upright, or None if there is none or the EXIF is corrupt."""
    if image.format == "TIFF":
        return None  # The TIFF decoders apply the orientation.
    # `ImageOps.exif_transpose` also serializes the other tags, which fails if one of them has the wrong type.
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, TypeError, ValueError, struct.error):
        return None


def _convert_to_uint8(image: Image.Image, samples: DeepSamples, bit_depth: int) -> Image.Image:
    limit = 1 if image.mode == "F" else MAX_UINT16
    if not (samples.values.min() >= 0 and samples.max_value <= limit):
        raise UnreadableImageError(f"has values outside 0 to {limit}; save it with 8 or 16 bits")
    value_range = samples.stated_range or 2**bit_depth - 1
    if value_range == MAX_UINT16 and samples.values.ndim == 3 and image.format != "JPEG2000":
        image.load()  # Pillow's reduction to 8 bits is correct for the full range, but overflows in JPEG 2000.
        return image
    values = (samples.values.astype(np.float32) * (255 / value_range)).round().clip(max=255).astype(np.uint8)
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _TIFF_MIN_IS_WHITE
    return Image.fromarray(255 - values if is_inverted else values)


@functools.lru_cache(maxsize=32)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is sRGB or invalid for `mode`."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if (source_profile.profile.profile_description or "").startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # Image viewers also ignore a profile that is corrupt or describes another color space.
