"""Dispatch of a command line to its command, and conversion of the result to an exit code."""

import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from vitproof.cli.parser import CommandLine, parse_command_line
from vitproof.config.classes import parse_classes_setting
from vitproof.config.fields import apply_overrides
from vitproof.config.gates import parse_gates
from vitproof.config.harden import AUDIT_ONLY_KEYS, DEFAULT_RECIPES, resolve_harden_config
from vitproof.config.recipes import is_recipe_file, resolve_recipe
from vitproof.config.schema import DEFAULT_RECIPE, AuditConfig, CorruptConfig, Recipe, RuntimeConfig
from vitproof.config.yaml_io import format_yaml, read_yaml
from vitproof.errors import InputError
from vitproof.runtime.console import escape_control_characters, log_to_console

EXIT_SUCCESS, EXIT_GATE_FAILED, EXIT_BAD_INPUT, EXIT_INTERNAL_ERROR = 0, 1, 2, 3
_LOST_PEER_PATTERN = re.compile(r"gloo.*Connection (closed|reset) by peer")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or `sys.argv` if it is None, and return the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_console():
            return _run_command(parse_command_line(argv))
    except BrokenPipeError:  # The reader of standard output, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_SUCCESS
    except (InputError, OSError) as error:
        print(escape_control_characters(f"vitproof: {_format_error(error)}", allowed_characters="\n"), file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from what was saved.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:  # Python would exit with 1, which means that a gate failed.
        if isinstance(error, RuntimeError) and _LOST_PEER_PATTERN.search(str(error)):
            print("vitproof: another process of this torchrun job has exited. See its error.", file=sys.stderr)
            return EXIT_BAD_INPUT
        traceback.print_exc()
        return EXIT_INTERNAL_ERROR


def _format_error(error: Exception) -> str:
    """Return the message of `error`, without the traceback that a data loader embeds if a worker raised it."""
    name = type(error).__name__
    match = re.fullmatch(rf"Caught {name} in DataLoader worker .*\n(?:\S+\.)?{name}: (.*)\n", str(error), re.DOTALL)
    return match[1] if match else str(error)


def _run_command(command_line: CommandLine) -> int:
    command, arguments, settings = command_line
    config_file = Path(arguments.pop("config")) if "config" in arguments else None
    if command == "train":
        arguments["recipe"], settings = _resolve_train_recipe(arguments.get("recipe"), config_file, settings), {}
    elif config_file:
        settings = read_yaml(config_file) | settings

    resolved_yaml = _format_resolved_settings(command, arguments, settings)
    if arguments.pop("print_config", False):
        print(resolved_yaml, end="")
        return EXIT_SUCCESS
    parse_gates(arguments.get("gates", ()))
    if "shift" in arguments:
        arguments["shift"] = _parse_shift_sources(arguments["shift"])
    missing_flags = [f"--{name}" for name in ("data", "out") if name not in arguments]
    if command in ("harden", "train", "audit") and missing_flags:
        raise InputError(f"{command} requires {' and '.join(missing_flags)}. See `vitproof {command} --help`.")

    if "classes" in settings:  # As a Python argument, one word would be a sequence of characters.
        settings["classes"] = parse_classes_setting(settings["classes"])
    result = getattr(import_module(f"vitproof.commands.{command}"), command)(**arguments, **settings)
    if command == "predict":
        for file, label, confidence in result:
            print(escape_control_characters(file), escape_control_characters(label), f"{confidence:.4f}", sep="\t")
    if getattr(result, "passed", True):
        return EXIT_SUCCESS
    return EXIT_BAD_INPUT if command == "check" else EXIT_GATE_FAILED


def _resolve_train_recipe(recipe_source: str | None, config_file: Path | None, settings: dict[str, Any]) -> Recipe:
    """Combine `--recipe`, `--config` and the setting flags."""
    if config_file is None:
        return resolve_recipe(recipe_source or DEFAULT_RECIPE, settings)
    if recipe_source and is_recipe_file(recipe_source):
        return resolve_recipe(recipe_source, read_yaml(config_file) | settings)
    return resolve_recipe(config_file, settings | ({"recipe": recipe_source} if recipe_source else {}))


def _format_resolved_settings(command: str, arguments: dict[str, Any], settings: dict[str, Any]) -> str:
    """Validate `settings`, and return every setting of `command` as YAML."""
    if command == "train":
        return format_yaml(arguments["recipe"])
    if command == "harden":
        config = resolve_harden_config(arguments.get("recipes", DEFAULT_RECIPES), arguments.get("seeds"), settings)
        documents = [
            f"# recipe {escape_control_characters(name)}\n{format_yaml(recipe)}"
            for name, recipe in config.recipes.items()
        ]
        audit_keys = {key.split(".")[0] for key in AUDIT_ONLY_KEYS}
        return "---\n".join([*documents, f"# audits\n{format_yaml(config.audit, audit_keys)}"])
    config_class = {"audit": AuditConfig, "corrupt": CorruptConfig}.get(command, RuntimeConfig)
    return format_yaml(apply_overrides(config_class(), settings))


def _parse_shift_sources(entries: Sequence[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for entry in entries:
        name, _, source = entry.partition("=")
        if not (name and source):
            raise InputError(f"--shift takes NAME=SRC, such as sketch=data/sketches, not '{entry}'.")
        if name in sources:
            raise InputError(f"Two shift sets are named '{name}'.")
        sources[name] = source
    return sources
