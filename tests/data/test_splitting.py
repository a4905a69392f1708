import dataclasses
import shutil

import numpy as np
import pytest
from data_samples import count_images_per_class, scan_source
from samples import write_class_directories

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.grouping import assign_groups
from vitproof.data.splitting import select_held_out_images, split_images, subsample_stratified
from vitproof.data.training_data import load_training_data


def split_stratified(images, val_fraction, seed):
    images = assign_groups(images, "auto", will_be_split=True)
    return split_images(images, select_held_out_images(images, val_fraction, seed))


def test_test_split_is_used_only_for_evaluation(tmp_path):
    write_class_directories(tmp_path / "train", {"red": 10, "blue": 10})
    write_class_directories(tmp_path / "test", {"red": 3, "blue": 3}, seed=1)
    data = load_training_data(tmp_path, None, Recipe(), include_test_split=True)
    assert (len(data.train), len(data.val), len(data.evaluation)) == (16, 4, 6)
    assert not np.isin(data.evaluation.content_hashes, [*data.train.content_hashes, *data.val.content_hashes]).any()


@pytest.mark.parametrize("seed", range(5))
def test_split_is_stratified_seeded_and_groups_duplicates(tmp_path, seed):
    write_class_directories(tmp_path, {"red": 40, "green": 10, "blue": 1})
    shutil.copytree(tmp_path / "green", tmp_path / "green/duplicates")
    images = scan_source(tmp_path)
    train, val = split_stratified(images, 0.2, seed)
    assert count_images_per_class(train) == {"red": 32, "green": 16, "blue": 1}
    assert count_images_per_class(val) == {"red": 8, "green": 4}
    assert not np.isin(val.content_hashes, train.content_hashes).any()
    assert split_stratified(images, 0.2, seed)[1].compute_fingerprint() == val.compute_fingerprint()
    assert split_stratified(images, 0.2, 9)[1].compute_fingerprint() != val.compute_fingerprint()


def test_minority_class_is_in_both_splits_at_an_imbalance_of_1000_to_1(tmp_path):
    write_class_directories(tmp_path, {"red": 2000, "blue": 2}, size=(4, 4))
    data = load_training_data(tmp_path, None, Recipe())
    assert count_images_per_class(data.train) == {"red": 1600, "blue": 1}
    assert count_images_per_class(data.val) == {"red": 400, "blue": 1}


def test_single_class_after_skipping_unreadable_images_raises(tmp_path):
    write_class_directories(tmp_path, {"red": 5, "blue": 0})
    (tmp_path / "blue/empty.png").touch()
    with pytest.raises(InputError, match="one class, 'red'"):
        load_training_data(tmp_path, None, Recipe(skip_unreadable=True))


def test_subsample_preserves_class_proportions(image_directory):
    subset = subsample_stratified(scan_source(image_directory), 9)
    assert count_images_per_class(subset) == {"red": 3, "green": 3, "blue": 3}


@pytest.mark.parametrize("seed", range(3))
def test_merging_two_images_changes_few_held_out_images(tmp_path, seed):
    images = assign_groups(scan_source(write_class_directories(tmp_path, {"red": 50, "blue": 50})), "none")
    first, second = np.argsort(np.where(images.labels == 0, images.content_hashes, np.iinfo(np.uint64).max))[:2]
    group_ids = np.where(np.arange(100) == second, images.group_ids[first], images.group_ids)
    merged_images = dataclasses.replace(images, group_ids=group_ids)
    is_changed = select_held_out_images(images, 0.2, seed) != select_held_out_images(merged_images, 0.2, seed)
    assert is_changed.sum() <= 2
