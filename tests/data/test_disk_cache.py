from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vitproof.data import disk_cache


def test_concurrent_writes_are_atomic_and_leave_no_temporary_file(cache_directory):
    path = disk_cache.get_entry_path("scans", "shared")

    def save_and_count_distinct_values(fill_value):
        disk_cache.save_arrays(path, "key", {"values": np.full(50_000, fill_value)})
        return len(set(disk_cache.load_arrays(path, "key")["values"]))

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(save_and_count_distinct_values, range(20))) == {1}
    assert list(cache_directory.glob("*/*")) == [path]
