"""The forms in which the command line, YAML and Python give the setting `classes`."""

import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

from vitproof.errors import InputError

IMAGENET_KEYWORD = "imagenet"


def parse_classes_setting(value: object) -> tuple[str, ...] | None:
    """Return the entries of `value`, which stay text. A single entry is a file or `IMAGENET_KEYWORD`.

    Raises:
        InputError: If `value` is empty or has no order.
    """
    if value is None or (isinstance(value, str) and value == "null"):
        return None
    if isinstance(value, os.PathLike):
        return (os.fspath(value),)
    if isinstance(value, str):
        if value.startswith("[") and value.endswith("]"):
            return tuple(name.strip() for name in value[1:-1].split(","))
        return (value,)
    if not isinstance(value, Iterable) or isinstance(value, Set | Mapping) or not (names := tuple(map(str, value))):
        raise InputError(f"Setting 'classes' must be a list of names in output order, or a file, not {value!r}.")
    return names


def expand_character_classes(value: object) -> object:
    """Return a Python argument such as "0123456789" as one name per character, unless it is a file or the keyword."""
    is_word = isinstance(value, str) and value.isalnum() and value != IMAGENET_KEYWORD and not Path(value).is_file()
    return tuple(str(value)) if is_word else value
