"""Reading and writing of settings as YAML."""

import dataclasses
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from vitproof.config.fields import flatten_mapping
from vitproof.errors import InputError

MAX_YAML_BYTES = 100_000

# For these mistakes, PyYAML's message is unclear or points at the following line.
_SYNTAX_HINTS = {
    "\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "It contains a no-break space; type a plain space instead.",
    "```": "Remove the lines of backticks.",
}


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the settings in the file `path`, by dotted key.

    Scalars stay strings, because only the type of a setting determines what `1e-4` or `010` means.

    Raises:
        InputError: If the file is unreadable, larger than `MAX_YAML_BYTES`, or not a YAML mapping.
    """
    try:
        with path.open("rb") as file:  # `path` may be a pipe, whose size stat does not report.
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise InputError(f"{path} is larger than {MAX_YAML_BYTES:,} bytes, the limit for a settings file.")
        document = yaml.load(content, _SettingsLoader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        hints = [hint for substring, hint in _SYNTAX_HINTS.items() if substring.encode() in content]
        raise InputError("\n".join([f"{path} is not valid YAML: {error}", *hints])) from None
    if document is not None and not isinstance(document, dict):
        raise InputError(f"{path} must contain lines of 'setting: value'. --print_config writes an example.")
    return flatten_mapping(document or {})


def format_yaml(config: Any, top_level_keys: Container[str] | None = None) -> str:
    """Return the settings of `config` as YAML, restricted to `top_level_keys` if given."""
    settings = dataclasses.asdict(config)
    if top_level_keys is not None:
        settings = {key: value for key, value in settings.items() if key in top_level_keys}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class _SettingsLoader(yaml.BaseLoader):
    """Rejects duplicate keys, which PyYAML accepts silently, and aliases, which can expand without bound."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not supported", problem_mark=self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)
