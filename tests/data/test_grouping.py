from pathlib import Path

import numpy as np
import pytest
from data_samples import scan_source
from PIL import Image, ImageOps
from samples import create_textured_image, write_textured_directories

import vitproof
from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.grouping import assign_groups
from vitproof.data.leakage import find_leaked_images
from vitproof.data.training_data import load_training_data


def write_videos(root, header="path,label,video_id"):
    """Write 2 classes of 10 videos with 3 unrelated-looking frames each, and return the path of their CSV file."""
    rng, lines = np.random.default_rng(0), [header]
    for video in range(20):
        for frame in range(3):
            create_textured_image(rng).save(root / f"v{video}_{frame}.png")
            lines.append(f"v{video}_{frame}.png,{'ab'[video % 2]},{video}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


def get_name_prefixes(images):
    return {images.get_name(index).split("_")[0] for index in range(len(images))}


@pytest.mark.parametrize("split_seed", range(3))
@pytest.mark.parametrize(
    ("column", "group"), [("video_id", "auto"), ("Patient", "auto"), ("reel", "reel"), ("reel", r"(v\d+)_")]
)
def test_declared_groups_do_not_straddle_the_split(tmp_path, column, group, split_seed):
    source = write_videos(tmp_path, f"path,label,{column}")
    data = load_training_data(source, None, Recipe(group=group, split_seed=split_seed))
    assert (len(data.train), len(data.val), data.val.group_count) == (48, 12, 4)
    assert not get_name_prefixes(data.train) & get_name_prefixes(data.val)


@pytest.mark.parametrize(("group", "message"), [("reel", "neither a column"), ("(clip)", "matches no path")])
def test_unknown_group_raises(tmp_path, group, message):
    with pytest.raises(InputError, match=message):
        load_training_data(write_videos(tmp_path), None, Recipe(group=group))


def test_copies_join_the_group_of_their_original(tmp_path):
    write_textured_directories(tmp_path, 15)
    for path in list(tmp_path.glob("*/*.png")):
        image = Image.open(path)
        image.resize((64, 48)).save(path.with_name(f"{path.stem}_small.jpg"), quality=70)
        ImageOps.mirror(image).save(path.with_name(f"{path.stem}_mirrored.png"))
        path.rename(path.with_name(f"{path.stem}_original.png"))
    images = assign_groups(scan_source(tmp_path), "auto")
    assert images.group_count == 30
    for group_id in np.unique(images.group_ids):
        assert len(get_name_prefixes(images.select(images.group_ids == group_id))) == 1
    assert assign_groups(images, "none").group_count == 90


def test_independent_images_are_not_merged(tmp_path):
    assert assign_groups(scan_source(write_textured_directories(tmp_path, 60)), "auto").group_count == 120


def test_groups_do_not_depend_on_image_order(tmp_path):
    images = scan_source(write_videos(tmp_path))
    order = np.random.default_rng(0).permutation(len(images))
    expected = assign_groups(images, "auto").group_ids[order]
    assert np.array_equal(assign_groups(images.select(order), "auto").group_ids, expected)


def test_class_that_is_one_inferred_group_is_split_by_image(tmp_path, caplog):
    write_textured_directories(tmp_path, 10)
    image = Image.open(tmp_path / "a/0.png")
    (tmp_path / "c").mkdir()
    (tmp_path / "a/0.png").unlink()
    for quality in range(80, 90):
        image.save(tmp_path / f"c/{quality}.jpg", quality=quality)
    data = load_training_data(tmp_path, None, Recipe())
    assert np.count_nonzero(data.val.labels == 2) == 2
    assert "'c' look like one group" in caplog.text


def test_copies_stay_together_in_a_class_that_is_one_series(tmp_path, caplog, monkeypatch):
    write_textured_directories(tmp_path, 6)
    for path in list(tmp_path.glob("*/*.png")):
        Image.open(path).save(path.with_name(f"{path.stem}_copy.jpg"))
        path.rename(path.with_name(f"{path.stem}_original.png"))
    monkeypatch.setattr("vitproof.data.grouping.cluster_series", lambda thumbnails, labels: labels)
    images = assign_groups(scan_source(tmp_path), "auto")
    assert np.unique(images.group_ids, return_counts=True)[1].tolist() == [2] * 12
    assert "'a', 'b' look like one group" in caplog.text


def write_panning_videos(root, frames_by_split, seed):
    """Write 2 classes of 8 videos that pan over a tinted scene, and return `root`."""
    rng = np.random.default_rng(seed)
    for video in range(16):
        pixels = rng.integers(0, 120, (4, 4, 3)) + rng.integers(0, 136, 3)
        scene = Image.fromarray(pixels.astype(np.uint8)).resize((120, 120), Image.Resampling.BICUBIC)
        for split, frames in frames_by_split.items():
            (directory := root / split / "ab"[video % 2]).mkdir(parents=True, exist_ok=True)
            for frame in frames:
                left, top = 12 + 5 * np.cos(frame * np.pi / 5), 12 + 5 * np.sin(frame * np.pi / 5)
                scene.resize((48, 48), box=(left, top, left + 96, top + 96)).save(
                    directory / f"{seed}{video}_{frame}.png"
                )
    return root


def test_frames_of_training_videos_are_excluded_from_the_given_splits(tmp_path):
    write_panning_videos(tmp_path, {"train": range(8), "val": [8], "test": [9]}, seed=0)
    write_panning_videos(tmp_path, {"val": [0], "test": [5]}, seed=1)
    data = load_training_data(tmp_path, None, Recipe())
    assert sorted(Path(data.val.get_name(index)).name[0] for index in range(len(data.val))) == ["1"] * 16
    test = scan_source(tmp_path / "test")
    (is_leaked,) = find_leaked_images([test], data.describe_training_images(), "auto")
    is_training_video = np.array([Path(test.get_name(index)).name[0] == "0" for index in range(32)])
    assert is_leaked[is_training_video].mean() >= 0.9 and not is_leaked[~is_training_video].any()
    assert any("of val continue a series" in problem for problem in vitproof.check(tmp_path).problems)
    assert len(load_training_data(tmp_path, None, Recipe(group="none")).val) == 32


def test_equal_roboflow_stems_in_two_splits_are_not_a_leak(tmp_path):
    for seed, split in enumerate(("train", "valid")):
        for path in list(write_textured_directories(tmp_path / split, 4, seed).glob("*/*.png")):
            path.rename(path.with_name(f"photo{path.stem}_png.rf.{seed:032x}.png"))
    data = load_training_data(tmp_path, None, Recipe())
    assert "source_image" in data.train.group_source
    assert len(data.val) == 8
