import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_samples import compute_source_fingerprint, convert_source, scan_source
from samples import write_parquet

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.image_set import hash_column_values
from vitproof.data.sources import open_source
from vitproof.data.training_data import load_training_data
from vitproof.label_map import LabelMap, get_imagenet_ids, get_imagenet_lemmas


def test_parquet_splits_have_the_fingerprints_of_the_class_directories(
    tmp_path, image_directory, shift_image_directory
):
    shard_directory = tmp_path / "data"
    write_parquet(shard_directory / "train-00000-of-00001.parquet", image_directory)
    write_parquet(
        shard_directory / "validation-00000-of-00001.parquet", shift_image_directory, names=("blue", "red", "green")
    )
    write_parquet(shard_directory / "test-00000-of-00001.parquet", shift_image_directory, label=-1)
    data = load_training_data(tmp_path, None, Recipe(), include_test_split=True)
    assert data.train.compute_fingerprint() == compute_source_fingerprint(image_directory)
    assert data.evaluation.compute_fingerprint() == compute_source_fingerprint(shift_image_directory)


def test_reader_recreates_a_corrupt_or_deleted_unpacked_file(dataset_directory, cache_directory):
    images = scan_source(convert_source(dataset_directory, "parquet"))
    expected = (dataset_directory / "blue/0.png").read_bytes()
    (unpacked_path,) = cache_directory.glob("unpacked/*")
    unpacked_path.write_bytes(bytes(unpacked_path.stat().st_size))
    assert images.reader(0) == expected
    shutil.rmtree(cache_directory)
    assert images.reader(0) == expected


def write_columns(path, class_names=None, **columns):
    table = pa.table({"image": [b"content"] * len(columns["label"]), **columns})
    features = {"label": {"names": class_names}} if class_names else {}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


@pytest.mark.parametrize("lemma_count", [1, None])
def test_imagenet_lemma_names_match_by_position(tmp_path, lemma_count):
    names = [", ".join(lemmas.split(", ")[:lemma_count]) for lemmas in get_imagenet_lemmas().values()]
    labels = [134, 517, 638, 639, 264, 474]
    images = open_source(write_columns(tmp_path / "data.parquet", names, label=labels))["all"]()
    assert images.map_labels(LabelMap(get_imagenet_ids())).tolist() == labels


def test_repeated_class_names_are_not_merged(tmp_path):
    images = open_source(write_columns(tmp_path / "data.parquet", ["bat", "owl", "bat"], label=[0, 1, 2]))["all"]()
    assert [images.class_names[label] for label in images.labels] == ["bat (0)", "owl", "bat (2)"]


def test_cell_without_bytes_is_read_from_the_current_file(tmp_path, dataset_directory):
    red, green, blue = (dataset_directory / name / "0.png" for name in ("red", "green", "blue"))
    cells = [{"bytes": None, "path": str(red)}, {"bytes": green.read_bytes(), "path": "absent.png"}]
    cells += [{"bytes": None, "path": "beside.png"}, {"bytes": None, "path": "above.png"}]
    path = write_columns(tmp_path / "shards/data.parquet", image=cells, label=["a"] * 4)
    shutil.copy(blue, tmp_path / "shards/beside.png")
    shutil.copy(red, tmp_path / "above.png")
    images = scan_source(path)
    reader = pickle.loads(pickle.dumps(images.reader))
    assert list(map(reader, range(4))) == [file.read_bytes() for file in (red, green, blue, red)]
    shutil.copy(green, tmp_path / "above.png")
    assert scan_source(path).content_hashes[3] == images.content_hashes[1]
    (tmp_path / "above.png").unlink()
    with pytest.raises(InputError, match=r"#3: refers to the file .*above\.png"):
        scan_source(path)


def test_file_with_only_paths_is_read(tmp_path, dataset_directory):
    cells = [{"bytes": None, "path": str(dataset_directory / "red/0.png")}]
    assert len(scan_source(write_columns(tmp_path / "data.parquet", image=cells, label=["red"]))) == 1


def test_other_scalar_columns_are_metadata_columns(tmp_path):
    time = pa.array([1, 2], pa.timestamp("ns"))
    site = pa.array(["x", None]).dictionary_encode()
    write_columns(tmp_path / "0.parquet", label=["a", "b"], track=[7, None], site=site, time=time, box=[[1], [2]])
    write_columns(tmp_path / "1.parquet", label=["a", "b"], track=[7.0, float("nan")])
    columns = pickle.loads(pickle.dumps(open_source(tmp_path)["all"]().metadata_columns))
    assert list(columns) == ["track", "site", "time"]
    np.testing.assert_array_equal(columns["track"], hash_column_values(["7", "", "7", ""]))
    np.testing.assert_array_equal(columns["site"], hash_column_values(["x", "", "", ""]))
    assert len(set(columns["time"])) == 3
