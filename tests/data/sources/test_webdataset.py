import json
import os
import pickle
import tarfile

import numpy as np
import pytest
from data_samples import compute_source_fingerprint, convert_source, scan_source, write_tar, write_webdataset

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.image_set import hash_column_values
from vitproof.data.sources import open_source
from vitproof.data.sources.benchmarks import identify_benchmark
from vitproof.data.training_data import load_training_data
from vitproof.label_map import get_imagenet_ids, get_imagenet_lemmas

ANNOTATION_FACTORIES = {
    "cls": lambda class_name: {".cls": f"{class_name}\n", ".txt": "a caption", ".mask.png": "not the image"},
    "json": lambda class_name: {".json": json.dumps({"width": 40, "label": class_name}), ".txt": "a caption"},
    "txt": lambda class_name: {".json": json.dumps({"width": 40}), ".txt": class_name},
}


@pytest.mark.parametrize("label_format", ANNOTATION_FACTORIES)
def test_tar_splits_have_the_fingerprints_of_the_class_directories(
    tmp_path, image_directory, shift_image_directory, label_format
):
    create_annotations, root = ANNOTATION_FACTORIES[label_format], tmp_path / "shards"
    train_paths, val_paths = sorted(image_directory.glob("*/*")), sorted(shift_image_directory.glob("*/*"))
    for shard_index, image_paths in enumerate((train_paths[:20], [], train_paths[20:])):
        write_webdataset(root / f"train/{shard_index:04}.tar", image_paths, create_annotations)
    write_webdataset(root / "set-validation-0000.tar", val_paths, create_annotations)
    write_webdataset(root / "set-test-0000.tar", train_paths, lambda class_name: {".cls": "-1"})
    data = load_training_data(root, None, Recipe(), include_test_split=True)
    assert data.train.compute_fingerprint() == compute_source_fingerprint(image_directory)
    assert data.evaluation.compute_fingerprint() == compute_source_fingerprint(shift_image_directory)
    assert data.train.get_name(44) == "0002.tar#./red/9.png"


def test_hidden_and_metadata_members_are_ignored(tmp_path, dataset_directory):
    members = [
        ("README.txt", b"notes"),
        ("._a.png", b"x"),
        ("a.png", (dataset_directory / "red/0.png").read_bytes()),
        ("._a.cls", b"x"),
        ("a.cls", b"7"),
        ("__MACOSX/b.png", b"x"),
    ]
    images = scan_source(write_tar(tmp_path / "shard.tar", members))
    assert (len(images), images.class_names) == (1, ("7",))


def test_unlabeled_archive_among_class_directories_is_ignored(dataset_directory, shift_image_directory):
    write_webdataset(dataset_directory / "download.tar", sorted(dataset_directory.glob("red/*")), lambda class_name: {})
    assert compute_source_fingerprint(dataset_directory) == compute_source_fingerprint(shift_image_directory)


@pytest.mark.parametrize(
    ("members", "expected_message"),
    [
        ([("a.png", b"x")], "a.png has no label"),
        ([("a.cls", b"1"), ("b.cls", b"2"), ("a.png", b"x")], "a has a label but no adjacent image.*--sort=name"),
        ([("a.cls", b"1"), ("a.png", b"x"), ("a.jpg", b"x")], "several images"),
        ([("a.json", b'{"label": [1, 2]}'), ("a.png", b"x")], "must contain one class"),
        ([("a.json", b"{"), ("a.png", b"x")], "cannot read a label from a.json"),
        ([("a.cls", b"1"), ("a.png", b"x")], "shard.tar#a.png: not an image"),
    ],
)
def test_invalid_sample_raises_with_the_cause(tmp_path, members, expected_message):
    write_tar(tmp_path / "shards/shard.tar", members)
    with pytest.raises(InputError, match=expected_message):
        scan_source(tmp_path / "shards")


@pytest.mark.parametrize("offset_in_member", [0, 100, 600])
def test_truncated_archive_raises(dataset_directory, offset_in_member):
    path = convert_source(dataset_directory, "tar")
    with tarfile.open(path) as archive:
        os.truncate(path, archive.getmembers()[10].offset + offset_in_member)
    with pytest.raises(InputError, match="must be a complete, uncompressed tar file"):
        scan_source(path)


def write_indexed_samples(path, labels):
    members = [[(f"{row}.cls", str(label).encode()), (f"{row}.png", b"content")] for row, label in enumerate(labels)]
    return write_tar(path, [member for sample in members for member in sample])


def test_class_list_names_the_label_indices(tmp_path):
    shard_path = write_indexed_samples(tmp_path / "set/test/0.tar", [2, 0, 1])
    assert open_source(shard_path)["all"]().class_names == ("0", "1", "2")
    (tmp_path / "set/classnames.txt").write_bytes(b"bat\r\nbarn owl\r\nbat\r\n\r\n")
    for images in (open_source(tmp_path / "set")["test"](), open_source(shard_path)["all"]()):
        assert [images.class_names[label] for label in images.labels] == ["bat (2)", "bat (0)", "barn owl"]
    (tmp_path / "set/classnames.txt").write_text("bat\nowl\n")
    with pytest.raises(InputError, match=r"classnames\.txt has no name for the labels 2 "):
        open_source(shard_path)["all"]()


def test_class_list_of_imagenet_r_identifies_the_benchmark(tmp_path):
    wordnet_ids = get_imagenet_ids("r")
    lemmas = [get_imagenet_lemmas()[wordnet_id].split(",")[0] for wordnet_id in wordnet_ids]
    (tmp_path / "classnames.txt").write_text("\n".join(lemmas))
    images = open_source(write_indexed_samples(tmp_path / "0.tar", range(200)))["all"]()
    assert tuple(images.class_names[label] for label in images.labels) == wordnet_ids
    assert identify_benchmark(images) == "ImageNet-R"


def test_other_scalar_json_fields_are_metadata_columns(tmp_path):
    members = [("a.json", b'{"label": "x", "video": 7, "box": [1]}'), ("a.png", b"content")]
    members += [("b.cls", b"y"), ("b.json", b"not JSON"), ("b.png", b"content"), ("c.cls", b"y"), ("c.png", b"content")]
    members += [("d.cls", b"y"), ("d.json", b'{"video": "7", "site": "s"}'), ("d.png", b"content")]
    path = write_tar(tmp_path / "0.tar", members)
    for _ in ("uncached", "cached"):
        columns = pickle.loads(pickle.dumps(open_source(path)["all"]().metadata_columns))
        assert list(columns) == ["video", "site"]
        np.testing.assert_array_equal(columns["video"], hash_column_values(["7", "", "", "7"]))
        np.testing.assert_array_equal(columns["site"], hash_column_values(["", "", "", "s"]))
