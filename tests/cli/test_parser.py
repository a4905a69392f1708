import subprocess
import sys

import pytest

from vitproof.cli.parser import parse_command_line
from vitproof.config.recipes import RECIPES, resolve_recipe


@pytest.mark.parametrize("name", RECIPES)
def test_printed_config_resolves_to_the_same_recipe(run_cli, tmp_path, name):
    flags = ["--model-args", "depth=2", "num_heads=3", "--lr=2e-5"]
    exit_code, stdout, _ = run_cli("train", "--recipe", name, *flags, "--print_config")
    (tmp_path / "printed.yaml").write_text(stdout)
    expected = resolve_recipe(name, {"model_args": ["depth=2", "num_heads=3"], "lr": 2e-5})
    assert (exit_code, resolve_recipe(tmp_path / "printed.yaml")) == (0, expected)


@pytest.mark.parametrize("argv", [["--help"], ["harden", "--help"], ["train", "--epoch", "1"], ["audit", "--limit=x"]])
def test_help_and_invalid_settings_do_not_import_torch(argv):
    command = [sys.executable, "-X", "importtime", "-m", "vitproof", *argv]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (0 if "--help" in argv else 2)
    assert " torch" not in result.stderr
    assert "Traceback" not in result.stderr


def test_recipe_flag_cannot_contradict_the_config_file(run_cli, tmp_path):
    (tmp_path / "config.yaml").write_text("recipe: negative")
    exit_code, _, stderr = run_cli("train", "--config", tmp_path / "config.yaml", "--recipe", "plain", "--print_config")
    assert (exit_code, "describes recipe 'negative'" in stderr) == (2, True)


def test_boolean_flag_does_not_consume_a_positional_argument():
    command_line = parse_command_line(["predict", "--skip-unreadable", "a.png"])
    assert (command_line.arguments, command_line.settings) == ({"images": ["a.png"]}, {"skip_unreadable": "true"})


def test_underscores_are_normalized_in_flags_but_not_in_values():
    actual = parse_command_line(["train", "--batch_size=8", "--fit_head", "false", "--data=my_photos"])
    assert actual == ("train", {"data": "my_photos"}, {"batch_size": "8", "fit_head": "false"})
    assert parse_command_line(["predict", "--", "--batch_size"]).arguments == {"images": ["--batch_size"]}
