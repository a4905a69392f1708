import pytest
from samples import write_class_directories

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.image_set import encode_labels
from vitproof.data.training_data import load_training_data
from vitproof.label_map import LabelMap


def test_map_labels_matches_by_name_when_classes_are_missing_or_empty(tmp_path):
    write_class_directories(tmp_path / "train", {"2": 2, "10": 2, "100": 2, "Café au lait": 2})
    write_class_directories(tmp_path / "val", {"10": 0, "2": 1, "cafe\u0301_au_lait": 1}, seed=1)
    data = load_training_data(tmp_path, None, Recipe())
    label_map = LabelMap(data.train.class_names)
    assert [label_map.names[target] for target in data.val.map_labels(label_map)] == ["2", "Café au lait"]


def test_encode_labels_raises_at_the_class_limit_without_exhausting_its_input():
    class_names, _ = encode_labels(map(str, range(100_000)), "ids")
    assert len(class_names) == 100_000
    with pytest.raises(InputError, match="ids has more than 100,000 classes"):
        encode_labels(map(str, range(10**12)), "ids")
