import os
import shutil

import pytest
from data_samples import scan_source, spy_on_decode

from vitproof import InputError
from vitproof.data import scan_cache
from vitproof.data.scanning import scan_image_sets
from vitproof.data.sources import get_evaluation_split, open_source
from vitproof.data.splitting import subsample_stratified


def scan_subset(source, limit):
    scan_image_sets([subsample_stratified(get_evaluation_split(open_source(source)), limit)], skip_unreadable=False)


def test_edit_that_preserves_size_and_mtime_invalidates_the_entry(dataset_directory):
    scan_source(dataset_directory)
    path = dataset_directory / "red/0.png"
    original_stat = path.stat()
    path.write_bytes(bytes(original_stat.st_size))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(InputError, match=r"red/0\.png: not an image"):
            scan_source(dataset_directory)


def test_overlapping_scans_decode_each_image_once(dataset_directory, image_directory, monkeypatch):
    decode_calls = spy_on_decode(monkeypatch)
    scan_subset(dataset_directory, limit=6)
    scan_source(dataset_directory)
    shutil.copy(image_directory / "red/10.png", dataset_directory / "red")
    scan_subset(dataset_directory, limit=18)
    assert (len(scan_source(dataset_directory)), len(decode_calls)) == (19, 19)


def test_changed_decoder_signature_invalidates_all_entries(dataset_directory, monkeypatch):
    decode_calls = spy_on_decode(monkeypatch)
    scan_source(dataset_directory)
    monkeypatch.setattr(scan_cache, "get_decoder_signature", lambda: "another Pillow version")
    scan_source(dataset_directory)
    assert len(decode_calls) == 36
