import pytest

from vitproof.cli.parser import parse_command_line
from vitproof.config.fields import apply_overrides
from vitproof.config.recipes import resolve_recipe
from vitproof.config.schema import RuntimeConfig
from vitproof.config.search import expand_search
from vitproof.config.yaml_io import format_yaml
from vitproof.errors import InputError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, 64) for value in (64, "64", "64x64", (64, 64), [64])),
        *((value, (32, 128)) for value in ("32x128", "32 X 128", (32, 128), ["32", "128"], "[32, 128]")),
        *((value, None) for value in (None, "null")),
    ],
)
def test_every_spelling_gives_the_canonical_value(value, expected):
    assert apply_overrides(RuntimeConfig(), {"image_size": value}).image_size == expected


@pytest.mark.parametrize("value", ["", "x", "32x", "3x32x32", (3, 32, 32), 32.5, True, -32, "4x64", "64x5000", []])
def test_invalid_size_is_refused(value):
    with pytest.raises(InputError, match="Setting 'image_size' must be"):
        apply_overrides(RuntimeConfig(), {"image_size": value})


def test_flag_takes_one_token():
    command_line = parse_command_line(["predict", "--image-size", "32x128", "photo.jpg"])
    assert (command_line.settings, command_line.arguments["images"]) == ({"image_size": "32x128"}, ["photo.jpg"])


def test_size_survives_yaml_round_trip(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text("image_size: 32x128")
    path.write_text(format_yaml(resolve_recipe(path)))
    assert resolve_recipe(path).image_size == (32, 128)


def test_sizes_can_be_searched():
    trials = expand_search(resolve_recipe("plain", {"search": "image_size=64,32x128"}))
    assert [trial.recipe.image_size for trial in trials] == [64, (32, 128)]
