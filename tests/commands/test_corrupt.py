import pytest
from PIL import Image
from samples import write_class_directories

import vitproof


def test_written_images_match_those_of_corruption_probe(run_cli, tmp_path, untrained_model_directory):
    data_directory = write_class_directories(tmp_path / "data", {"red": 2, "blue": 2}, size=(32, 32))
    output_directory = tmp_path / "corrupted"
    flags = ["--out", output_directory, "--corruptions", "fog", "snow", "--severities", "5"]
    exit_code, _, _ = run_cli("corrupt", data_directory, *flags)
    assert exit_code == 0
    assert len(list(output_directory.glob("*/5/*/*.png"))) == 8

    settings = {"precision": "fp32", "corruption.sweep": "full", "probes": "corruption"}
    shift = {"fog": output_directory / "fog/5"}
    audit = vitproof.audit(data_directory, tmp_path / "audit", model=untrained_model_directory, shift=shift, **settings)
    outcomes = audit.read_outcomes()
    actual = sorted(outcomes["shift/fog"]["confidence"].to_pylist())
    expected = sorted(outcomes["corruption/fog/5"]["confidence"].to_pylist())
    assert actual == pytest.approx(expected, abs=2e-3)


def test_preview_has_one_tile_per_corruption_and_severity(run_cli, tmp_path, image_directory):
    exit_code, _, _ = run_cli("corrupt", image_directory, "--preview", "--out", tmp_path)
    assert exit_code == 0
    with Image.open(tmp_path / "preview.png") as preview:
        assert preview.size == (5 * 224, 19 * 224)


@pytest.mark.parametrize(
    ("settings", "expected_size", "has_edge"),
    [
        ({}, (224, 224), True),
        ({"image_size": "128x512"}, (448, 112), True),
        ({"whole_image": False}, (224, 224), False),
    ],
)
def test_copies_keep_edges_unless_cropped(tmp_path, settings, expected_size, has_edge):
    image = Image.new("RGB", (600, 100))
    image.paste("red", (0, 0, 30, 100))
    (tmp_path / "data/a").mkdir(parents=True)
    image.save(tmp_path / "data/a/0.png")
    directory = vitproof.corrupt(tmp_path / "data", tmp_path / "out", corruptions="pixelate", severities=1, **settings)
    with Image.open(next(directory.glob("*/*/*/*.png"))) as copy:
        assert copy.size == expected_size
        assert copy.getpixel((0, 0)) == ((255, 0, 0) if has_edge else (0, 0, 0))
