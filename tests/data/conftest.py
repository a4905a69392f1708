import shutil

import pytest
from data_samples import redirect_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty cache for each test."""
    return redirect_cache(tmp_path_factory.mktemp("cache"), monkeypatch)


@pytest.fixture
def dataset_directory(tmp_path, shift_image_directory):
    """A writable copy of `shift_image_directory`: 3 classes of 6 images."""
    return shutil.copytree(shift_image_directory, tmp_path / "data")
