import numpy as np
import pytest
from data_samples import scan_source
from samples import create_image, encode_image

from vitproof import InputError
from vitproof.data.scanning import scan_image_sets
from vitproof.data.sources import get_evaluation_split, open_source


def test_unreadable_images_are_listed_in_one_error_or_skipped(dataset_directory, caplog):
    (dataset_directory / "red/0.png").write_bytes((dataset_directory / "red/0.png").read_bytes()[:900])
    (dataset_directory / "blue/empty.jpg").touch()
    (dataset_directory / "green/page.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"(?s)3 image.*empty.jpg: empty file.*page.jpg: not an image.*red/0.png"):
        scan_source(dataset_directory)
    (images,) = scan_image_sets([get_evaluation_split(open_source(dataset_directory))], skip_unreadable=True)
    assert (len(images), len(images.skipped_images)) == (17, 3)
    assert "Skipping 3 unreadable image(s)." in caplog.messages


@pytest.mark.parametrize(
    ("image_format", "save_options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), *((name, {}) for name in ("WEBP", "AVIF", "GIF", "BMP", "TIFF"))],
)
def test_scan_detects_a_truncated_file(dataset_directory, image_format, save_options):
    content = encode_image(create_image("red", np.random.default_rng(0), (96, 96)), image_format, **save_options)
    (dataset_directory / "red/truncated.jpg").write_bytes(content[: len(content) * 9 // 10])
    with pytest.raises(InputError, match=r"(?s)1 image.*red/truncated\.jpg"):
        scan_source(dataset_directory)
