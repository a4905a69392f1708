"""Dataclasses whose fields declare their stored keys, so that renaming a field never changes a file."""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Any, NamedTuple, Self, get_args, get_origin, get_type_hints


class Codec(NamedTuple):
    """Converts a value that is neither a record nor JSON data to its stored form, and back."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def map_to_key(key: str, *, default: Any = MISSING, omit_default: bool = False, codec: Codec | None = None) -> Any:
    """Return a dataclass field that is stored under `key`.

    Args:
        key: The key in the stored mapping.
        default: The value of the field when `key` is absent.
        omit_default: Whether to omit `key` when the value equals `default`.
        codec: The conversion of the value, if its type annotation does not determine one.
    """
    return dataclasses.field(default=default, metadata={"key": key, "omit_default": omit_default, "codec": codec})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """The base class of stored structures. Every field of a subclass is declared with `map_to_key`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        content = {}
        for field in dataclasses.fields(self):
            value, codec = getattr(self, field.name), field.metadata["codec"]
            if not (field.metadata["omit_default"] and value == field.default):
                content[field.metadata["key"]] = codec.encode(value) if codec else _encode_value(value)
        return content

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Parse the stored form `content`. Raise KeyError if it lacks the key of a field that has no default."""
        annotations, values = _get_annotations(cls), {}
        for field in dataclasses.fields(cls):
            key, codec = field.metadata["key"], field.metadata["codec"]
            if key in content or field.default is MISSING:
                value = content[key]
                values[field.name] = codec.decode(value) if codec else _decode_value(value, annotations[field.name])
        return cls(**values)


_get_annotations: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


def _encode_value(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_encode_value, value))
    return value


def _decode_value(value: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is types.UnionType:  # Always `X | None`.
        return None if value is None else _decode_value(value, arguments[0])
    if origin is dict:
        return {key: _decode_value(item, arguments[1]) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(_decode_value(item, arguments[0]) for item in value)
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return annotation.from_dict(value)
    return value
