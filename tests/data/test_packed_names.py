import numpy as np

from vitproof.data.packed_names import PackedNames, pack_names


def test_names_are_not_padded_and_subsets_share_the_buffer():
    names = PackedNames.from_buffer(pack_names(["ü/" + "x" * 250, *"abc" * 1000]))
    assert len(names.buffer) + names.offsets.nbytes < 11 * len(names)
    subset = names[np.array([3, 0])]
    assert (subset[0], subset[1][:4].decode()) == (b"c", "ü/x")
    assert subset.buffer is names.buffer
