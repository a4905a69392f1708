"""The subcommands and their flags. Every setting in `vitproof.config.schema` is a flag."""

import argparse
import sys
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, override

from vitproof import __version__
from vitproof.config.fields import SettingSpec, describe_type, get_setting_specs, is_list_type
from vitproof.config.harden import AUDIT_ONLY_KEYS, DEFAULT_RECIPES
from vitproof.config.recipes import RECIPES
from vitproof.config.schema import (
    DEFAULT_MODEL,
    DEFAULT_RECIPE,
    AuditConfig,
    CorruptConfig,
    ModelConfig,
    Recipe,
    RuntimeConfig,
)
from vitproof.errors import InputError, format_suggestions

_SETTING_PREFIX = "setting:"
_BOOLEAN_LITERALS = ("true", "false", "yes", "no", "on", "off", "0", "1")
_RECIPE_KEYS = [key for key in get_setting_specs(Recipe) if key not in ("recipe", "model")]

_NO_IMAGES = "the following arguments are required: IMAGE_OR_DIRECTORY"
_SOURCE_HELP = (
    "class directories, a directory with train/ and val/, a CSV, Parquet, tar shards, a torchvision name, or 'demo'"
)
_MODEL_HELP = f"timm name, Hugging Face id, directory, weights file or ONNX file (default: {DEFAULT_MODEL})"
_GATE_HELP = "exit with 1 unless this holds, such as '{}'; add .low or .high to the metric for its interval"


class CommandLine(NamedTuple):
    """A parsed command line: the subcommand, its arguments by name, and its unparsed settings by dotted key."""

    command: str
    arguments: dict[str, Any]
    settings: dict[str, Any]


class _Parser(argparse.ArgumentParser):
    """Raises InputError instead of exiting, omits absent flags from the result, and records its flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        self.flags = ["--help"]
        self.boolean_flags: set[str] = set()

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def add_flag(self, name: str, group: Any = None, **options: Any) -> str:
        """Add the flag of the argument `name`, with hyphens for underscores, to `group` if given, and return it."""
        flag = f"--{name.replace('_', '-')}"
        (group or self).add_argument(flag, **{"dest": name, **options})
        self.flags.append(flag)
        return flag

    def add_settings(self, config_class: type, title: str, keys: Container[str] | None = None) -> None:
        """Add a flag for each setting of `config_class`, or for `keys` only. `title` names the top-level group."""
        groups: dict[str, Any] = {}
        for key, spec in get_setting_specs(config_class).items():
            if keys is not None and key not in keys:
                continue
            section = key.rpartition(".")[0] or title
            if section not in groups:
                groups[section] = self.add_argument_group(f"{section} settings")
            options: dict[str, Any] = {"metavar": "X"}
            if is_list_type(spec.annotation):
                options |= {"nargs": "*", "action": "extend"}
            elif spec.annotation is bool:
                options = {"nargs": "?", "const": "true", "metavar": "true|false"}
            flag = self.add_flag(key, groups[section], dest=_SETTING_PREFIX + key, help=_format_help(spec), **options)
            if spec.annotation is bool:
                self.boolean_flags.add(flag)


def parse_command_line(argv: Sequence[str] | None) -> CommandLine:
    """Parse `argv`, or `sys.argv` if it is None.

    Raises:
        InputError: If a flag or argument is unknown, malformed or missing.
    """
    parser = _Parser(prog="vitproof", description="Find a vision transformer's brittle features and train them out.")
    parser.add_argument("--version", action="version", version=f"vitproof {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_Parser)
    command_parsers = {}
    for name, (description, add_arguments) in _COMMANDS.items():
        command_parsers[name] = subparsers.add_parser(name, help=description, description=description)
        add_arguments(command_parsers[name])

    tokens = list(sys.argv[1:] if argv is None else argv)
    if tokens and tokens[0] in command_parsers:
        tokens = _normalize_flags(tokens, command_parsers[tokens[0]])
    namespace, unknown_tokens = parser.parse_known_args(tokens)
    if unknown_tokens:
        token, command_parser = unknown_tokens[0].partition("=")[0], command_parsers[namespace.command]
        token_type = "setting" if token.startswith("-") else "argument"
        hint = format_suggestions(token, command_parser.flags)
        raise InputError(f"Unknown {token_type} '{token}'.{hint} See `{command_parser.prog} --help`.")

    if namespace.command == "predict" and not getattr(namespace, "images", None):
        namespace.images = _take_trailing_paths(vars(namespace)) or command_parsers["predict"].error(_NO_IMAGES)

    arguments, settings = {}, {}
    for name, value in vars(namespace).items():
        if name.startswith(_SETTING_PREFIX):
            # A single token may be a whole list in YAML syntax: [a,b], [] or null.
            is_single_token = isinstance(value, list) and len(value) == 1
            settings[name.removeprefix(_SETTING_PREFIX)] = value[0] if is_single_token else value
        else:
            arguments[name] = value
    return CommandLine(arguments.pop("command"), arguments, settings)


def _take_trailing_paths(values: dict[str, Any]) -> list[str]:
    """Remove and return the existing paths that a list setting consumed, as in `--mean 0.5 0.5 0.5 photo.jpg`."""
    paths: list[str] = []
    for tokens in reversed([value for value in values.values() if isinstance(value, list)]):
        while len(tokens) > 1 and Path(tokens[-1]).expanduser().exists():
            paths.insert(0, tokens.pop())
        if paths:
            break
    return paths


def _normalize_flags(tokens: Sequence[str], parser: _Parser) -> list[str]:
    """Accept underscores in flags, as YAML spells them, and keep a boolean flag from consuming a positional token."""
    normalized_tokens = list(tokens)
    for index, token in enumerate(tokens):
        if token == "--":
            break
        name, separator, value = token.partition("=")
        flag = name.replace("_", "-")
        if flag not in parser.flags:
            continue
        has_value = bool(separator) or (index + 1 < len(tokens) and tokens[index + 1].lower() in _BOOLEAN_LITERALS)
        is_bare_boolean = flag in parser.boolean_flags and not has_value
        normalized_tokens[index] = f"{flag}=true" if is_bare_boolean else flag + separator + value
    return normalized_tokens


def _format_help(spec: SettingSpec) -> str:
    notes = [describe_type(spec.annotation).removesuffix(" or null")] if "Literal" in str(spec.annotation) else []
    if spec.default not in (None, (), False):
        default_values = spec.default if isinstance(spec.default, tuple) else [spec.default]
        notes.append(f"default: {' '.join(map(str, default_values)).lower()}")
    return (spec.help + (f" ({'; '.join(notes)})" if notes else "")).replace("%", "%%")


def _add_harden_arguments(parser: _Parser) -> None:
    parser.usage = "%(prog)s --data SRC --out DIR [--shift NAME=SRC ...] [--model M] [--recipes R ...] [settings]"
    _add_training_flags(parser, "DIR")
    _add_shift_flags(parser)
    recipes_help = (
        f"{', '.join(RECIPES)} or YAML files; the first is the baseline (default: {' '.join(DEFAULT_RECIPES)})"
    )
    parser.add_flag("recipes", nargs="+", action="extend", metavar="R", help=recipes_help)
    parser.add_flag("seeds", nargs="+", action="extend", metavar="N", help="one run per recipe and seed (default: 0)")
    _add_gate_flag(parser, "robustness/top1.low>0")
    _add_config_flags(parser)
    parser.add_settings(Recipe, "recipe", _RECIPE_KEYS)
    parser.add_settings(AuditConfig, "audit", AUDIT_ONLY_KEYS)


def _add_train_arguments(parser: _Parser) -> None:
    parser.usage = "%(prog)s --data SRC --out RUN [--model M] [--recipe NAME | --config FILE] [settings]"
    _add_training_flags(parser, "RUN")
    parser.add_flag("recipe", metavar="NAME", help=f"{', '.join(RECIPES)} (default: {DEFAULT_RECIPE})")
    _add_config_flags(parser)
    parser.add_settings(Recipe, "recipe", _RECIPE_KEYS)


def _add_audit_arguments(parser: _Parser) -> None:
    parser.usage = "%(prog)s --model M --data SRC --out DIR [--shift NAME=SRC ...] [settings]"
    parser.add_flag("model", metavar="M", help=_MODEL_HELP)
    parser.add_flag("data", metavar="SRC", help=_SOURCE_HELP)
    parser.add_flag("out", metavar="DIR", help="a new directory, or that of the same audit to resume it")
    _add_shift_flags(parser)
    _add_gate_flag(parser, "clean/top1>=0.9")
    _add_config_flags(parser)
    parser.add_settings(AuditConfig, "audit")


def _add_compare_arguments(parser: _Parser) -> None:
    parser.add_argument("audits", nargs="+", metavar="AUDIT", help="audit directories; the first is the baseline")
    parser.add_flag("out", metavar="DIR", required=True, help="a new directory")
    _add_gate_flag(parser, "clean/top1>=-0.01")


def _add_predict_arguments(parser: _Parser) -> None:
    parser.usage = "%(prog)s --model M IMAGE_OR_DIRECTORY ... [settings]"
    parser.add_argument("images", nargs="*", metavar="IMAGE_OR_DIRECTORY")
    parser.add_flag("model", metavar="M", help=_MODEL_HELP)
    parser.add_settings(RuntimeConfig, "runtime")


def _add_export_arguments(parser: _Parser) -> None:
    parser.add_flag("model", metavar="RUN", required=True, help="a run directory, or any other model")
    parser.add_flag("format", required=True, choices=("timm", "transformers", "onnx"))
    parser.add_flag("out", metavar="PATH", required=True, help="a new directory, or for ONNX a new file")
    parser.add_flag("audit", metavar="DIR", help="the audit whose scores go into the model card (default: RUN/audit)")
    parser.add_settings(ModelConfig, "model")


def _add_check_arguments(parser: _Parser) -> None:
    parser.add_argument("data", metavar="SRC", help=_SOURCE_HELP)
    parser.add_flag("val", metavar="SRC", help="validation images")
    parser.add_flag("shift", nargs="+", action="extend", metavar="NAME=SRC", help="images from other conditions")
    parser.add_flag("model", metavar="M", help="also match the classes against this model's, and use its features")
    parser.add_flag("group", metavar="X", help=_format_help(get_setting_specs(Recipe)["group"]))
    parser.add_flag("out", metavar="DIR", help="also find likely wrong labels, and show the images in DIR/report.html")
    parser.add_settings(ModelConfig, "model")


def _add_corrupt_arguments(parser: _Parser) -> None:
    parser.usage = "%(prog)s SRC --out DIR [--preview] [settings]"
    parser.add_argument("data", metavar="SRC", help=_SOURCE_HELP)
    parser.add_flag("out", metavar="DIR", required=True, help="a new directory")
    parser.add_settings(CorruptConfig, "corrupt")


def _add_training_flags(parser: _Parser, output_metavar: str) -> None:
    parser.add_flag("data", metavar="SRC", help=_SOURCE_HELP)
    parser.add_flag("val", metavar="SRC", help="validation images; by default, a fraction of --data is held out")
    parser.add_flag("model", dest=_SETTING_PREFIX + "model", metavar="M", help=_MODEL_HELP)
    parser.add_flag("out", metavar=output_metavar, help="a new directory, or that of the same command to resume it")


def _add_shift_flags(parser: _Parser) -> None:
    parser.add_flag("shift", nargs="+", action="extend", metavar="NAME=SRC", help="images from other conditions")
    parser.add_flag("cue_conflict", metavar="DIR", help="the cue-conflict stimuli, to measure shape bias")


def _add_gate_flag(parser: _Parser, example: str) -> None:
    parser.add_flag("gate", dest="gates", nargs="+", action="extend", metavar="TEST", help=_GATE_HELP.format(example))


def _add_config_flags(parser: _Parser) -> None:
    parser.add_flag("config", metavar="FILE", help="a YAML file of settings; flags override it")
    parser.add_flag("print_config", action="store_true", help="print every setting as YAML, and exit")


_COMMANDS: dict[str, tuple[str, Callable[[_Parser], None]]] = {
    "harden": ("Train each recipe, audit each run, and report whether it helped.", _add_harden_arguments),
    "train": ("Train one model.", _add_train_arguments),
    "audit": ("Score a model on clean, scrambled, corrupted and shifted images.", _add_audit_arguments),
    "compare": ("Compare audits of the same images, paired by image.", _add_compare_arguments),
    "predict": ("Print each image's file, class name and confidence, separated by tabs.", _add_predict_arguments),
    "export": ("Write a model for timm, transformers or ONNX Runtime, and verify its logits.", _add_export_arguments),
    "check": ("Find unreadable files, groups, duplicates, leaks, and wrong labels or classes.", _add_check_arguments),
    "corrupt": ("Write corrupted copies of a dataset in the ImageNet-C layout, or a preview.", _add_corrupt_arguments),
}
