"""Generate docs/api.md from the docstrings of the public API: python docs/generate_api.py"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import vitproof

OUTPUT_PATH = Path(__file__).with_name("api.md")
HEADER = "# API reference\n\nGenerated from the docstrings by `make docs`. Edit the docstrings, not this file."
FUNCTIONAL_MODULE_NAMES = ("augment", "corruptions", "patches", "losses", "diversity")
MAX_LINE_LENGTH = 120
MAX_DEFAULT_LENGTH = 60

_VARIADIC_PREFIXES: dict[int, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: .*)?\n)+)", re.MULTILINE)
_ENTRY_PATTERN = re.compile(r"^([*\w][^:\n]*):(.*(?:\n .*)*)", re.MULTILINE)

# Public functions or classes, by the qualified name under which users import them.
Members = dict[str, Callable[..., Any]]


def get_exported_functions(module_name: str) -> Members:
    """Return the functions in the `__all__` of `module_name`."""
    module = importlib.import_module(module_name)
    members = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def get_result_classes() -> Members:
    """Return the vitproof classes in the return annotations of the commands and of `Objective.forward`."""
    result_classes: Members = {}
    for function in (*get_exported_functions("vitproof").values(), vitproof.Objective.forward):
        # Evaluate only the return annotation: parameter annotations may need TYPE_CHECKING imports.
        annotation = get_signature(function).return_annotation
        if isinstance(annotation, str):
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        for candidate in getattr(annotation, "__args__", (annotation,)):
            if inspect.isclass(candidate) and candidate.__module__.startswith("vitproof."):
                result_classes[candidate.__name__] = candidate
    return dict(sorted(result_classes.items()))


def get_callable_sections() -> dict[str, Members]:
    """Return the members that are documented with a signature, by section title."""
    return {
        "Commands": get_exported_functions("vitproof"),
        "Objective": {"vitproof.Objective": vitproof.Objective, "Objective.forward": vitproof.Objective.forward},
        **{name.capitalize(): get_exported_functions(f"vitproof.{name}") for name in FUNCTIONAL_MODULE_NAMES},
        "Seeding": {"vitproof.seeding.derive_seed": importlib.import_module("vitproof.seeding").derive_seed},
    }


def get_signature(member: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `member`. Python 3.14's deferred annotations are returned as unevaluated strings."""
    try:
        annotationlib = importlib.import_module("annotationlib")
    except ModuleNotFoundError:
        return inspect.signature(member)
    return inspect.signature(member, annotation_format=annotationlib.Format.STRING)


def get_parameters(member: Callable[..., Any]) -> list[inspect.Parameter]:
    return [parameter for name, parameter in get_signature(member).parameters.items() if name != "self"]


def get_docstring(member: object) -> str:
    """Return the docstring of `member`, followed by that of its `__init__` if it defines one. Neither is inherited."""
    docstrings = [member.__doc__]
    if inspect.isclass(member):
        # dataclass and NamedTuple substitute the signature for a missing docstring.
        if (member.__doc__ or "").startswith(f"{member.__name__}("):
            docstrings = []
        if "__init__" in vars(member):
            docstrings.append(vars(member)["__init__"].__doc__)
    return "\n\n".join(inspect.cleandoc(docstring) for docstring in docstrings if docstring)


def format_default(value: object) -> str:
    """Return `value` as a Python literal, or "..." if it is not a short literal."""
    items = value if isinstance(value, tuple) else (value,)
    is_literal = all(item is None or isinstance(item, str | int | float) for item in items)
    return repr(value).replace("'", '"') if is_literal and len(repr(value)) <= MAX_DEFAULT_LENGTH else "..."


def format_signature(name: str, member: Callable[..., Any]) -> str:
    """Return the call signature of `member` without annotations, with one parameter per line if it is too long."""
    parts: list[str] = []
    for parameter in get_parameters(member):
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        prefix = _VARIADIC_PREFIXES.get(parameter.kind, "")
        suffix = "" if parameter.default is parameter.empty else f"={format_default(parameter.default)}"
        parts.append(prefix + parameter.name + suffix)
    signature = f"{name}({', '.join(parts)})"
    if len(signature) <= MAX_LINE_LENGTH:
        return signature
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + ")"


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def format_docstring_section(match: re.Match[str]) -> str:
    """Convert a match of _SECTION_PATTERN to a Markdown paragraph or list."""
    title, body = match[1], textwrap.dedent(match[2])
    if title in ("Returns", "Yields"):
        return f"**{title}:** {collapse_whitespace(body)}\n\n"
    items = [f"- `{name}`: {collapse_whitespace(description)}\n" for name, description in _ENTRY_PATTERN.findall(body)]
    return f"**{'Arguments' if title == 'Args' else title}:**\n\n{''.join(items)}\n"


def format_docstring(member: object) -> str:
    """Convert the Google-style docstring of `member` to Markdown."""
    return _SECTION_PATTERN.sub(format_docstring_section, get_docstring(member) + "\n").strip()


def format_properties(result_class: object) -> str:
    """Return a Markdown list of the public properties of `result_class`, or "" if it has none."""
    items = [
        f"- `{name}`: {collapse_whitespace(get_docstring(member))}".removesuffix(": ")
        for name, member in vars(result_class).items()
        if isinstance(member, property) and not name.startswith("_")
    ]
    return "**Properties:**\n\n" + "\n".join(items) if items else ""


def generate_blocks() -> Iterator[str]:
    """Yield the Markdown blocks of the reference in order. A block may be empty."""
    yield HEADER
    for title, members in get_callable_sections().items():
        yield f"## {title}"
        for name, member in members.items():
            yield f"### `{name}`"
            yield f"```text\n{format_signature(name, member)}\n```"
            yield format_docstring(member)
    yield "## Results and errors"
    for name, result_class in (get_result_classes() | {"vitproof.InputError": vitproof.InputError}).items():
        yield f"### `{name}`"
        yield format_docstring(result_class)
        yield format_properties(result_class)


def generate_reference() -> str:
    return "\n\n".join(block for block in generate_blocks() if block) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
