import pytest

from vitproof import InputError
from vitproof.data.sources.cue_conflict import (
    CUE_CONFLICT_CATEGORIES,
    get_cue_conflict_class_indices,
    parse_cue_categories,
    read_cue_conflict,
)


def write_stimuli(directory, names):
    (directory / "cat").mkdir()
    for name in names:
        (directory / "cat" / name).touch()
    return directory


def test_stimuli_with_equal_shape_and_texture_are_excluded(tmp_path):
    images = read_cue_conflict(write_stimuli(tmp_path, ["cat1-cat2.png", "cat1-clock2.png"]))
    actual = [CUE_CONFLICT_CATEGORIES[index] for index in parse_cue_categories(images)[:, 0]]
    assert (len(images), actual, images.use_reference_decoding) == (1, ["cat", "clock"], True)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("cat1-cat2.png", "no image whose shape and texture differ"), ("cat1-sofa2.png", "is not named like")],
)
def test_invalid_stimuli_raise(tmp_path, name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_cue_conflict(write_stimuli(tmp_path, [name]))


def test_class_index_ranges_are_inclusive():
    indices_by_category = dict(zip(CUE_CONFLICT_CATEGORIES, get_cue_conflict_class_indices(), strict=True))
    assert (indices_by_category["bear"], indices_by_category["bicycle"]) == ([294, 295, 296, 297], [444, 671])
