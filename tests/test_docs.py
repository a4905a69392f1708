"""Tests of the generated API reference and of the links in the documentation."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
MARKDOWN_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]


@pytest.fixture(scope="module")
def generate_api():
    return SimpleNamespace(**runpy.run_path(str(REPOSITORY_ROOT / "docs/generate_api.py")))


def read_without_code_blocks(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def get_anchors(path):
    """Return the anchors that GitHub derives from the headings of the Markdown file at `path`."""
    headings = re.findall(r"^#+ (.+)$", read_without_code_blocks(path), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_api_reference_is_up_to_date(generate_api):
    actual = generate_api.OUTPUT_PATH.read_text(encoding="utf-8")
    assert actual == generate_api.generate_reference(), "docs/api.md is outdated. Run `make docs`."


def test_docstrings_name_every_parameter(generate_api):
    undocumented_parameters = [
        f"{name}: {parameter.name}"
        for members in generate_api.get_callable_sections().values()
        for name, member in members.items()
        for parameter in generate_api.get_parameters(member)
        if not re.search(rf"\b{parameter.name}\b", generate_api.get_docstring(member))
    ]
    assert undocumented_parameters == []


def test_google_style_sections_render_as_markdown(generate_api):
    def scale_values():
        """Scale `values`.

        Args:
            values: The input, with a description
                on two lines: the second has a colon.
            **settings: Overrides.

        Returns:
            The scaled
            values.

        Raises:
            InputError: If `values` is empty.
        """

    assert generate_api.format_docstring(scale_values) == (
        "Scale `values`.\n\n"
        "**Arguments:**\n\n"
        "- `values`: The input, with a description on two lines: the second has a colon.\n"
        "- `**settings`: Overrides.\n\n"
        "**Returns:** The scaled values.\n\n"
        "**Raises:**\n\n"
        "- `InputError`: If `values` is empty."
    )


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: path.relative_to(REPOSITORY_ROOT).as_posix())
def test_relative_links_resolve(path):
    prose = re.sub(r"`[^`]*`", "", read_without_code_blocks(path))
    broken_links = []
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", prose):
        relative_path, _, anchor = link.partition("#")
        target_path = path.parent / relative_path if relative_path else path
        if not target_path.exists() or (anchor and anchor not in get_anchors(target_path)):
            broken_links.append(link)
    assert broken_links == []
