import numpy as np
import pytest
from PIL import Image

from vitproof.data.scanning import filter_readable_images
from vitproof.data.similarity.perceptual_hash import find_copy_components
from vitproof.data.sources import open_source


def create_part_image(rng, size=224):
    """Return bright stripes that all parts share, with faint blotches that tell the parts apart."""
    stripes = np.where(np.arange(size) % 75 < 8, 60, 170)[:, None] + np.where(np.arange(size) < 30, -50, 0)
    blotches = Image.fromarray(rng.normal(0, 4, (12, 12)).astype(np.float32)).resize((size, size), Image.BICUBIC)
    return Image.fromarray((stripes + np.asarray(blotches)).astype(np.uint8))


@pytest.mark.parametrize("seed", range(2))
def test_similar_parts_are_distinct_from_each_other_but_not_from_their_copies(tmp_path, seed):
    rng, part_count = np.random.default_rng(seed), 60
    for name in ("copies", "originals"):
        (tmp_path / name).mkdir()
    for index in range(part_count):
        image = create_part_image(rng)
        image.save(tmp_path / f"originals/{index:02}.png")
        # An odd size is not divisible by the scales at which a JPEG can be decoded.
        image.resize((257 + 2 * index,) * 2).save(tmp_path / f"copies/{index:02}.jpg", quality=90)
    images = filter_readable_images(open_source(tmp_path)["all"]())
    copy_ids, original_ids = find_copy_components(images.descriptors["perceptual_hash"]).reshape(2, part_count)
    assert np.array_equal(copy_ids, original_ids)
    assert len(set(original_ids)) == part_count
