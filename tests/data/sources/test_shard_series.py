import pytest
from data_samples import write_tar

from vitproof import InputError
from vitproof.data.sources import open_source


def open_shards(directory, *names):
    """Write a shard for each of `names`, with one image whose class is that name, and return the splits."""
    for name in names:
        write_tar(directory / f"{name}.tar", [("0.cls", name.encode()), ("0.png", b"content")])
    return open_source(directory)


@pytest.mark.parametrize(
    "names",
    [
        ("id_test-00000-of-00001", "ood_test-00000-of-00001"),
        ("id_test-0000", "ood_test-0000"),
        ("test-id-0000", "test-ood-0000"),
        ("test_id", "test_ood"),
    ],
)
def test_test_sets_in_one_directory_are_not_merged(tmp_path, names):
    splits = open_shards(tmp_path, "train-0000", *names)
    assert splits["train"]().class_names == ("train-0000",)
    with pytest.raises(InputError, match=r"several test sets \(.*id.*, .*ood.*\)"):
        splits["test"]()


def test_series_with_the_plain_split_name_takes_precedence(tmp_path, caplog):
    assert open_shards(tmp_path, "id_val-0", "val-0", "val-1")["val"]().class_names == ("val-0", "val-1")
    assert "Ignoring id_val*" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ("test-00000-of-00002-9f2c", "test-00001-of-00002-ab01"),
        ("test-1-of-2", "test-2-of-2"),
        ("set-test-0-0001", "set-test-1-0001"),
        ("test-cats", "test-dogs"),
        ("test_n01440764", "test_n01443537"),
        ("0001_test", "0002_test"),
        ("test/9f2c", "test/ab01"),
    ],
)
def test_shards_of_one_set_are_concatenated(tmp_path, names):
    assert open_shards(tmp_path, *names)["test"]().class_names == names


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train-00000-of-00003"], "train-00001-of-00003, train-00002-of-00003"),
        (["train-00001-of-00003", "train-00003-of-00003"], "train-00002-of-00003"),
    ],
)
def test_missing_shards_are_named(tmp_path, names, expected):
    with pytest.raises(InputError, match=rf"lacks the shards {expected}\."):
        open_shards(tmp_path, *names)["train"]()


def test_one_shard_can_be_passed_by_name(tmp_path):
    open_shards(tmp_path, "train-00000-of-00003")
    assert len(open_source(tmp_path / "train-00000-of-00003.tar")["all"]()) == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("train-0", "dev-0", "eval-0"), {"train": "train-0", "val": "dev-0", "test": "eval-0"}),
        (("trainval-0", "test-0"), {"train": "trainval-0", "test": "test-0"}),
        (("val-0", "dev-0"), {"val": "val-0"}),
        (("dev-0",), {"all": "dev-0"}),
    ],
)
def test_other_split_words_name_only_the_missing_splits(tmp_path, names, expected):
    splits = open_shards(tmp_path, *names)
    assert {split: " ".join(read_split().class_names) for split, read_split in splits.items()} == expected
