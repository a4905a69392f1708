import shutil

import pytest
from data_samples import compute_source_fingerprint, count_images_per_class, scan_source
from samples import write_class_directories

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.sources.directory import create_unlabeled_set
from vitproof.data.training_data import load_training_data

NON_IMAGE_FILES = (".DS_Store", "README.md", "red/._0.png", "red/Thumbs.db", "red/notes.txt", "__MACOSX/red/a.png")


def test_traversal_skips_ignored_files_and_finds_nested_renamed_and_linked_images(
    dataset_directory, shift_image_directory
):
    root = dataset_directory
    for name in NON_IMAGE_FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("not an image")
    shutil.copytree(root / "red", root / ".ipynb_checkpoints")
    (root / "empty").mkdir()
    (root / "red/level1/level2").mkdir(parents=True)
    (root / "red/0.png").rename(root / "red/level1/level2/0.JPG")
    (root / "red/1.png").rename(root / "red/no-extension")
    (root / "green").rename(root.parent / "link-target")
    (root / "green").symlink_to(root.parent / "link-target")
    for name, target in (("to-root", root), ("to-parent", root / "red"), ("to-self", root / "red/to-self")):
        (root / "red" / name).symlink_to(target)
    assert compute_source_fingerprint(root) == compute_source_fingerprint(shift_image_directory)


def test_class_named_train_is_not_treated_as_a_split(tmp_path):
    write_class_directories(tmp_path, {"car": 2, "test": 2, "train": 2})
    assert scan_source(tmp_path).class_names == ("car", "test", "train")


@pytest.mark.parametrize("alias", ["val", "valid", "Validation"])
def test_validation_directory_is_detected_by_alias(tmp_path, alias):
    write_class_directories(tmp_path / "train", {"red": 5, "blue": 5})
    write_class_directories(tmp_path / alias, {"red": 3}, seed=1)
    data = load_training_data(tmp_path, None, Recipe())
    assert (len(data.train), count_images_per_class(data.val)) == (10, {"red": 3})


def test_unlabeled_set_preserves_file_order_and_requires_a_file(dataset_directory):
    names = ["red/0.png", "blue/1.png"]
    images = create_unlabeled_set("input", dataset_directory, names)
    assert (images.class_names, images.labels.tolist()) == (("",), [0, 0])
    assert [images.reader(row) for row in images.rows] == [(dataset_directory / name).read_bytes() for name in names]
    with pytest.raises(InputError, match="Found no images in input"):
        create_unlabeled_set("input", dataset_directory, [])
