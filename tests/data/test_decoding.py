import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from samples import encode_image

from vitproof.data import decoding
from vitproof.data.decoding import UnreadableImageError, decode_image

GRADIENT = Image.fromarray(np.stack([*np.mgrid[0:240:8, 0:240:6], np.full((30, 40), 90)], axis=2).astype(np.uint8))


def compute_mean_absolute_error(actual, expected):
    assert (actual.mode, actual.size) == ("RGB", expected.size)
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "HEIF"])
def test_format_is_detected_from_the_content(image_format):
    assert compute_mean_absolute_error(decode_image(encode_image(GRADIENT, image_format), 64), GRADIENT) < 5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_except_in_reference_decoding(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(GRADIENT.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif)
    assert compute_mean_absolute_error(decode_image(content, 64), GRADIENT) < 5
    assert image_format == "TIFF" or decode_image(content, 64, use_reference_decoding=True).size == (30, 40)


@pytest.mark.parametrize(("mode", "image_format"), [("CMYK", "JPEG"), ("L", "PNG"), ("P", "PNG"), ("1", "PNG")])
def test_color_mode_is_converted_to_rgb(mode, image_format):
    expected = GRADIENT.convert(mode)
    assert compute_mean_absolute_error(decode_image(encode_image(expected, image_format), 64), expected) < 3


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_uint16_is_rescaled_to_uint8(image_format):
    expected = GRADIENT.convert("L")
    image_uint16 = Image.fromarray(np.asarray(expected).astype(np.uint16) * 257)
    assert compute_mean_absolute_error(decode_image(encode_image(image_uint16, image_format), 64), expected) == 0


def test_transparency_is_composited_on_white():
    rgba_content = encode_image(Image.new("RGBA", (4, 4), (255, 0, 0, 0)))
    palette_content = encode_image(Image.new("P", (4, 4)), transparency=0)
    for content in (rgba_content, palette_content):
        assert decode_image(content, 4).getpixel((0, 0)) == (255, 255, 255)
    assert decode_image(encode_image(Image.new("LA", (4, 4), (0, 128))), 4).getpixel((0, 0)) == (127, 127, 127)


def test_icc_profile_is_converted_to_srgb(shared_directory):
    wide_gamut_path = shared_directory / "data/odd-images/colorchecker_ECI_RGB_v2.jpg"
    expected = Image.open(shared_directory / "data/odd-images/colorchecker_sRGB.jpg")
    assert compute_mean_absolute_error(decode_image(wide_gamut_path.read_bytes(), 4000), expected) < 2
    assert compute_mean_absolute_error(Image.open(wide_gamut_path), expected) > 2


def test_icc_profile_of_another_color_space_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    assert compute_mean_absolute_error(decode_image(encode_image(GRADIENT, icc_profile=profile), 64), GRADIENT) == 0


def test_large_jpeg_is_decoded_at_reduced_scale():
    assert decode_image(encode_image(GRADIENT.resize((2400, 1600)), "JPEG"), 300).size == (600, 400)


def test_200_megapixel_jpeg_is_decoded_without_a_warning(recwarn):
    content = bytearray(encode_image(Image.new("L", (16320, 8), 128), "JPEG"))
    # The single row of constant 8 x 8 blocks ends on a byte boundary, so it can be repeated to increase the height.
    scan_offset = content.index(b"\xff\xda") + 10
    struct.pack_into(">H", content, content.index(b"\xff\xc0") + 5, 12240)
    image = decode_image(bytes(content[:scan_offset] + content[scan_offset:-2] * 1530 + content[-2:]), 224)
    assert (image.size, image.getpixel((2039, 1529)), len(recwarn)) == ((2040, 1530), (128, 128, 128), 0)


def test_missing_heic_decoder_raises_with_the_install_command(monkeypatch):
    content = encode_image(GRADIENT, "HEIF")
    monkeypatch.setattr(decoding, "_ALLOWED_FORMATS", [name for name in decoding._ALLOWED_FORMATS if name != "HEIF"])
    with pytest.raises(UnreadableImageError, match="pip install pillow-heif"):
        decode_image(content, 64)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [17_000, 60_000])
def test_pixel_limit_is_enforced_from_the_header(size):
    content = encode_image(GRADIENT)
    header = b"IHDR" + struct.pack(">II", size, size) + content[24:29]
    with pytest.raises(UnreadableImageError, match="256 megapixels"):
        decode_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], 64)


def test_jpeg_with_a_mistyped_exif_tag_is_rotated():
    # Orientation 6, and an XResolution of type ASCII instead of RATIONAL.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    content = encode_image(GRADIENT.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    assert compute_mean_absolute_error(decode_image(content, 64), GRADIENT) < 5


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"not a TIFF header", b"II*\0", b"II*\0\xff\xff\0\0"])
@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "JPEG"])
def test_corrupt_exif_is_ignored(image_format, exif):
    content = encode_image(GRADIENT, image_format, exif=b"Exif\0\0" + exif)
    assert compute_mean_absolute_error(decode_image(content, 64), GRADIENT) < 5


@pytest.mark.parametrize("size", [(40, 30), (30, 40), (38, 28)])
def test_multi_page_tiff_is_refused(size):
    content = encode_image(GRADIENT, "TIFF", save_all=True, append_images=[GRADIENT.resize(size)])
    with pytest.raises(UnreadableImageError, match="multi-page TIFF"):
        decode_image(content, 64)


def test_tiff_pyramid_is_decoded_at_full_scale():
    levels = [GRADIENT.reduce(2), GRADIENT.reduce(4)]
    content = encode_image(GRADIENT, "TIFF", save_all=True, append_images=levels)
    assert compute_mean_absolute_error(decode_image(content, 64), GRADIENT) == 0


def test_tiff_thumbnail_before_the_page_is_skipped():
    page = GRADIENT.copy()
    page.encoderinfo = {"tiffinfo": {254: 0}}
    content = encode_image(GRADIENT.reduce(4), "TIFF", save_all=True, append_images=[page], tiffinfo={254: 1})
    assert compute_mean_absolute_error(decode_image(content, 64), GRADIENT) == 0


@pytest.mark.parametrize("size", [(20_000, 1), (1, 20_000)])
def test_extreme_aspect_ratio_is_refused(size):
    for raw_image in (Image.new("L", size), encode_image(Image.new("L", size))):
        with pytest.raises(UnreadableImageError, match="aspect ratio limit of 500:1"):
            decode_image(raw_image, 64)


def test_line_scan_is_decoded():
    assert decode_image(encode_image(Image.new("L", (8192, 32))), 64).size == (8192, 32)
