import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image
from samples import encode_image

from vitproof.data.decoding import decode_image, measure_bit_depth

GRAY = np.arange(256).reshape(8, 32)
COLOR = np.stack([GRAY, GRAY[::-1], GRAY // 2], axis=2)


def scale_to_depth(values, bits):
    return (values * ((2**bits - 1) / 255)).round().astype(np.uint16)


def encode_samples(values, suffix):
    channels = values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    return cv2.imencode(suffix, channels, options)[1].tobytes()


def encode_tiff(data, shape, tags):
    """Return an uncompressed TIFF with the strips `data`. All tags have the type SHORT and at most three values."""
    strips = data if isinstance(data, list) else [data]
    offsets = [8 + index * len(strips[0]) for index in range(len(strips))]
    tags = {256: [shape[1]], 257: [shape[0]], 258: [16], 262: [1], 273: offsets, **tags}
    tags[279] = [len(strip) for strip in strips]
    body, entries = b"".join(strips), b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"<{len(values)}H", *values)
        entries += struct.pack(
            "<HHI4s", tag, 3, len(values), packed[:4] if len(values) < 3 else struct.pack("<I", 8 + len(body))
        )
        body += packed if len(values) > 2 else b""
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


def insert_png_chunk(content, chunk):
    return (
        content[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    )


def assert_decodes_to(raw_image, expected, **options):
    expected = Image.fromarray(expected.astype(np.uint8)).convert("RGB")
    np.testing.assert_array_equal(decode_image(raw_image, 64, **options), expected)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("expected", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm", ".jp2"])
def test_untagged_image_is_scaled_by_the_measured_depth(suffix, expected, bits):
    expected = expected.repeat(4, axis=0)
    content = encode_samples(scale_to_depth(expected, bits), suffix)
    assert measure_bit_depth(content) == bits
    assert_decodes_to(content, expected, bit_depth=bits)


def test_image_in_memory_is_scaled_and_clipped():
    image = Image.fromarray(np.array([[0, 1023, 2048, 4095]], np.uint16))
    assert measure_bit_depth(image) == 12
    assert_decodes_to(image, np.array([[0, 255, 255, 255]]), bit_depth=10)
    assert_decodes_to(image, np.array([[0, 4, 8, 16]]))


def test_full_range_color_keeps_the_high_byte():
    values = np.random.default_rng(0).integers(0, 2**16, (8, 8, 3), np.uint16)
    assert_decodes_to(encode_samples(values, ".png"), values >> 8)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "PPM", "JPEG2000", "WEBP"])
def test_8_bit_image_has_no_depth_and_is_not_scaled(image_format):
    content = encode_image(Image.fromarray((COLOR // 32).astype(np.uint8)), image_format)
    assert measure_bit_depth(content) == 0
    assert_decodes_to(content, np.asarray(Image.open(io.BytesIO(content))), bit_depth=10)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_channel_does_not_count_towards_the_depth(suffix, opaque):
    alpha = np.where(GRAY < 32, 0, opaque).astype(np.uint16)
    content = encode_samples(np.dstack([scale_to_depth(COLOR, 12), alpha]), suffix)
    assert measure_bit_depth(content) == 12
    assert_decodes_to(content, np.where(alpha[..., None], COLOR, 255), bit_depth=12)


def test_packed_12_bit_tiff_is_scaled_by_bits_per_sample():
    data = bytes.fromhex("".join(f"{value:03x}" for value in scale_to_depth(GRAY, 12).flat))
    content = encode_tiff(data, GRAY.shape, {258: [12]})
    assert measure_bit_depth(content) == 0
    assert_decodes_to(content, GRAY)


@pytest.mark.parametrize("tag", [281, 341])
def test_tiff_is_scaled_by_its_maximum_sample_value(tag):
    content = encode_tiff(scale_to_depth(GRAY // 8, 12).tobytes(), GRAY.shape, {tag: [4095]})
    assert measure_bit_depth(content) == 0
    assert_decodes_to(content, GRAY // 8, bit_depth=10)


@pytest.mark.parametrize("tag_value", [255, 2039, 65535])
def test_maximum_sample_value_that_is_no_depth_is_ignored(tag_value):
    content = encode_tiff(scale_to_depth(GRAY // 2, 12).tobytes(), GRAY.shape, {281: [tag_value]})
    assert measure_bit_depth(content) == 12
    assert_decodes_to(content, GRAY // 2, bit_depth=12)


@pytest.mark.parametrize("bits", [12, 16])
def test_min_is_white_tiff_is_inverted(bits):
    content = encode_tiff(scale_to_depth(GRAY, bits).tobytes(), GRAY.shape, {262: [0]})
    assert_decodes_to(content, 255 - GRAY, bit_depth=bits)


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_deep_color_image_is_rotated_once(orientation, rotation_count, bits):
    values = scale_to_depth(np.rot90(COLOR, rotation_count), bits)
    tiff = encode_tiff(values.tobytes(), values.shape, {258: [16] * 3, 262: [2], 274: [orientation], 277: [3]})
    exif = Image.Exif()
    exif[274] = orientation
    for content in (tiff, insert_png_chunk(encode_samples(values, ".png"), b"eXIf" + exif.tobytes()[6:])):
        assert_decodes_to(content, COLOR, bit_depth=bits)


def test_planar_color_tiff_is_scaled():
    planes = [plane.tobytes() for plane in scale_to_depth(COLOR, 12).transpose(2, 0, 1)]
    content = encode_tiff(planes, COLOR.shape, {258: [16] * 3, 262: [2], 277: [3], 284: [2]})
    assert measure_bit_depth(content) == 12
    assert np.abs(np.asarray(decode_image(content, 64, bit_depth=12)) - COLOR).max() <= 16


@pytest.mark.parametrize("expected", [GRAY // 2, GRAY // 32], ids=["bright", "dark"])
@pytest.mark.parametrize("factor", [1, 16, 65535 / 4095], ids=["unscaled", "shifted", "scaled"])
def test_png_is_scaled_by_its_significant_bits(factor, expected):
    values = ((scale_to_depth(expected, 12) + 1) * float(factor)).round().astype(np.uint16)
    content = insert_png_chunk(encode_samples(values, ".png"), b"sBIT\x0c")
    assert measure_bit_depth(content) == 0
    assert_decodes_to(content, expected, bit_depth=10)


@pytest.mark.parametrize(("magic", "expected"), [(b"P5", GRAY), (b"P6", COLOR)], ids=["gray", "color"])
def test_netpbm_is_scaled_by_maxval_once(magic, expected):
    content = magic + b" 32 8 4095\n" + scale_to_depth(expected, 12).astype(">u2").tobytes()
    assert measure_bit_depth(content) == 0
    assert_decodes_to(content, expected, bit_depth=10)


def test_12_bit_jpeg2000_is_scaled_once():
    # The codec stores samples relative to the middle of the range, so changing the precision shifts them.
    image = Image.fromarray(scale_to_depth(GRAY, 12) + (2**15 - 2**11))
    content = bytearray(encode_image(image, "JPEG2000", no_jp2=True))
    content[42] = 11
    assert measure_bit_depth(bytes(content)) == 0
    assert_decodes_to(bytes(content), GRAY, bit_depth=10)
