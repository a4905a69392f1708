import pytest

from vitproof import InputError
from vitproof.config.yaml_io import read_yaml


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("optimizer:\n\tname: sgd\n", "Indent with spaces"),
        ("epochs:\u00a03\nlr: 0.1\n", "no-break space"),
        ("```yaml\nepochs: 3\n```\n", "Remove the lines of backticks"),
    ],
)
def test_yaml_syntax_error_includes_a_hint(tmp_path, text, expected_message):
    (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=expected_message):
        read_yaml(tmp_path / "recipe.yaml")
