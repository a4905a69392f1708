"""Declaration of settings on frozen dataclasses, and type-checked access to them by dotted key."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from vitproof.config.prerequisites import Prerequisite
from vitproof.errors import InputError, format_suggestions

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string", type(None): "null"}


@dataclass(frozen=True)
class SettingSpec:
    """The declaration of one setting. `define_setting` describes the attributes."""

    annotation: Any
    default: Any
    help: str
    minimum: float | None
    maximum: float | None
    requires: Prerequisite | None
    runtime_only: bool
    legacy_default: Any
    parse: Callable[[Any], Any] | None


def define_setting(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    requires: Prerequisite | None = None,
    runtime_only: bool = False,
    legacy_default: Any = dataclasses.MISSING,
    parse: Callable[[Any], Any] | None = None,
) -> Any:
    """Return the dataclass field of a setting.

    Args:
        default: The default value.
        help: One line for `--help`.
        minimum: Inclusive lower bound of the value, or of each element of a list.
        maximum: Inclusive upper bound.
        requires: The condition without which a recipe ignores the setting.
        runtime_only: Whether the setting affects only how a command executes, so that it may change on resuming.
        legacy_default: The value that gives the behavior of version 0.2, if that is not `default`. A stored file that
            lacks the setting has this value.
        parse: Converts a user's value, or raises InputError, for a setting whose type does not determine its syntax.
    """
    metadata = {
        "help": help,
        "minimum": minimum,
        "maximum": maximum,
        "requires": requires,
        "runtime_only": runtime_only,
        "legacy_default": default if legacy_default is dataclasses.MISSING else legacy_default,
        "parse": parse,
    }
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def get_setting_specs(config_class: type) -> dict[str, SettingSpec]:
    """Return the declaration of every setting of `config_class` and of its sections, by dotted key."""
    return dict(_iterate_specs(config_class, ""))


def get_setting_values(config: object) -> dict[str, Any]:
    """Return the value of every setting of `config`, by dotted key."""
    config_class: type = type(config)
    return {key: functools.reduce(getattr, key.split("."), config) for key in get_setting_specs(config_class)}


def create_legacy_config[T](config_class: type[T]) -> T:
    """Return the instance of `config_class` in which every setting has its legacy default."""
    hashable_class: type = config_class
    specs = get_setting_specs(hashable_class)
    return replace_values(config_class(), {key: spec.legacy_default for key, spec in specs.items()})


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert the nested `mapping` to a flat one whose keys are dotted and start with `prefix`."""
    flat_mapping: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            flat_mapping |= flatten_mapping(value, f"{prefix}{key}.")
        else:
            flat_mapping[f"{prefix}{key}"] = value
    return flat_mapping


def normalize_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten `overrides`, and replace the hyphens in its keys with underscores."""
    return {key.replace("-", "_"): value for key, value in flatten_mapping(overrides).items()}


def apply_overrides[T](config: T, overrides: Mapping[str, Any]) -> T:
    """Return a copy of `config` with `overrides` applied. Keys are nested or dotted, and values may be strings.

    Raises:
        InputError: If a key is unknown, or a value has the wrong type or is out of range.
    """
    config_class: type = type(config)
    specs = get_setting_specs(config_class)
    for key, value in normalize_overrides(overrides).items():
        if key not in specs:
            section_keys = [name for name in specs if name.startswith(f"{key}.")]
            hint = f" It is a section with the keys {', '.join(section_keys)}." if section_keys else ""
            raise InputError(f"Unknown setting '{key}'.{hint or format_suggestions(key, specs)}")
        config = _replace_value(config, key, _parse_value(key, specs[key], value))
    return config


def replace_values[T](config: T, values: Mapping[str, Any]) -> T:
    """Return a copy of `config` with the already validated `values`, by dotted key. Lists become tuples."""
    for key, value in values.items():
        config = _replace_value(config, key, tuple(value) if isinstance(value, list) else value)
    return config


def is_list_type(annotation: Any) -> bool:
    """Return whether a setting of type `annotation` takes a list of any length."""
    return any(Ellipsis in get_args(member) for member in (annotation, *get_args(annotation)))


def describe_type(annotation: Any) -> str:
    """Describe the type `annotation` for help texts and error messages."""
    if get_origin(annotation) is Literal:
        return "one of " + ", ".join(get_args(annotation))
    if get_origin(annotation) is tuple:
        return f"a list, each {describe_type(get_args(annotation)[0])}"
    if get_args(annotation):
        return " or ".join(map(describe_type, get_args(annotation)))
    return _TYPE_DESCRIPTIONS[annotation]


def _iterate_specs(config_class: Any, prefix: str) -> Iterator[tuple[str, SettingSpec]]:
    for field in dataclasses.fields(config_class):
        if dataclasses.is_dataclass(field.type):
            yield from _iterate_specs(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, SettingSpec(field.type, field.default, **field.metadata)


def _replace_value(config: Any, key: str, value: Any) -> Any:
    name, _, nested_key = key.partition(".")
    if nested_key:
        value = _replace_value(getattr(config, name), nested_key, value)
    return dataclasses.replace(config, **{name: value})


def _parse_value(key: str, spec: SettingSpec, raw_value: Any) -> Any:
    value = spec.parse(raw_value) if spec.parse else _parse_by_type(key, spec, raw_value)
    for element in value if isinstance(value, tuple) else [value]:
        if isinstance(element, int | float):
            _check_range(key, spec, element)
    return value


def _parse_by_type(key: str, spec: SettingSpec, raw_value: Any) -> Any:
    value = raw_value
    is_list_literal = isinstance(value, str) and (value.startswith("[") or value == "null")
    if is_list_type(spec.annotation) and not (isinstance(value, list | tuple | None) or is_list_literal):
        value = [value]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=spec.annotation)
    try:
        value = parser.parse_object({"value": value}).value
        is_valid = value is not None or type(None) in get_args(spec.annotation)
    except ArgumentError:
        is_valid = False
    if not is_valid:
        raise InputError(f"Setting '{key}' must be {describe_type(spec.annotation)}, not {raw_value!r}.")
    return value


def _check_range(key: str, spec: SettingSpec, number: float) -> None:
    minimum, maximum = spec.minimum, spec.maximum
    is_out_of_range = (minimum is not None and number < minimum) or (maximum is not None and number > maximum)
    if is_out_of_range or not math.isfinite(number):
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InputError(f"Setting '{key}' must be {bounds}, not {number}.")
