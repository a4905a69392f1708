"""Behavior that every file-based source format must have."""

import pickle
import shutil

import numpy as np
import pytest
from data_samples import (
    SOURCE_FORMATS,
    compute_source_fingerprint,
    convert_source,
    redirect_cache,
    scan_source,
    spy_on_decode,
)

from vitproof import InputError
from vitproof.data import image_set
from vitproof.data.sources import csv_file, parquet, webdataset

pytestmark = pytest.mark.parametrize("source_format", SOURCE_FORMATS)

CACHE_CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "bit_flips": lambda content: bytes(byte ^ (index % 97 == 96) for index, byte in enumerate(content)),
    "pickle": lambda content: pickle.dumps({"key": "anything"}),
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    return redirect_cache(tmp_path / "cache", monkeypatch)


@pytest.fixture
def dataset_directory(tmp_path, shift_image_directory):
    return shutil.copytree(shift_image_directory, tmp_path / "data")


def test_cached_scan_returns_the_same_set_without_indexing_or_decoding(dataset_directory, source_format, monkeypatch):
    decode_calls = spy_on_decode(monkeypatch)
    source = convert_source(dataset_directory, source_format)
    expected = scan_source(source)
    for module in (csv_file, webdataset, parquet):
        monkeypatch.setattr(module, "_build_index", None)
    monkeypatch.setattr(parquet, "_open_parquet", None)

    actual = pickle.loads(pickle.dumps(scan_source(source)))

    assert (len(decode_calls), actual.class_names, actual.max_image_size) == (18, expected.class_names, 40)
    assert np.array_equal(actual.content_hashes, expected.content_hashes)
    image_paths = sorted(dataset_directory.glob("*/*"))
    for index in np.random.default_rng(0).permutation(18):
        assert actual.reader(actual.rows[index]) == image_paths[index].read_bytes()
        assert actual.class_names[actual.labels[index]] == image_paths[index].parent.name


def test_editing_adding_or_removing_an_image_invalidates_the_cache(
    dataset_directory, image_directory, source_format, tmp_path
):
    previous_fingerprints = {compute_source_fingerprint(convert_source(dataset_directory, source_format))}
    modifications = (
        lambda: shutil.copy(image_directory / "red/9.png", dataset_directory / "red/0.png"),
        lambda: shutil.copy(image_directory / "red/10.png", dataset_directory / "red/10.png"),
        (dataset_directory / "blue/3.png").unlink,
    )
    for index, modify_dataset in enumerate(modifications):
        modify_dataset()
        expected = compute_source_fingerprint(shutil.copytree(dataset_directory, tmp_path / f"uncached-{index}"))
        actual = compute_source_fingerprint(convert_source(dataset_directory, source_format))
        assert actual == expected
        assert actual not in previous_fingerprints
        previous_fingerprints.add(actual)


@pytest.mark.parametrize("corruption", CACHE_CORRUPTIONS)
def test_corrupt_cache_does_not_change_the_result(dataset_directory, cache_directory, source_format, corruption):
    source = convert_source(dataset_directory, source_format)
    expected = compute_source_fingerprint(source)
    entry_paths = list(cache_directory.glob("*/*"))
    assert entry_paths
    for path in entry_paths:
        path.write_bytes(CACHE_CORRUPTIONS[corruption](path.read_bytes()))
    assert compute_source_fingerprint(source) == expected


def test_unwritable_cache_does_not_change_the_result(dataset_directory, cache_directory, source_format):
    cache_directory.parent.write_text("a file instead of a directory")
    actual = compute_source_fingerprint(convert_source(dataset_directory, source_format))
    assert actual == compute_source_fingerprint(dataset_directory)


def test_class_limit_raises_before_any_image_is_decoded(dataset_directory, source_format, monkeypatch):
    decode_calls = spy_on_decode(monkeypatch)
    monkeypatch.setattr(image_set, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match="more than 2 classes"):
        scan_source(convert_source(dataset_directory, source_format))
    assert not decode_calls
