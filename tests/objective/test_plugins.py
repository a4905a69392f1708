import pytest
import torch
from samples import create_tiny_model

from vitproof import InputError, Objective, losses
from vitproof.objective.plugins import resolve_function

PLUGIN_SOURCE = """
def zero_images(images, tile, generator=None):
    return images * 0


def sum_squares(vectors):
    return vectors.square().sum(dim=(-2, -1))
"""


def test_view_and_measure_are_loaded_from_plugin_file(images, labels, tmp_path):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    model = create_tiny_model("plain")
    settings = {
        "negative.views": f"{plugin_path}:zero_images",
        "diversity.weights_measure": f"{plugin_path}:sum_squares",
    }
    objective = Objective(model, "negative", **settings, diversity={"weights": 1, "weights_blocks": [-1]})
    terms = objective(images, labels).terms
    torch.testing.assert_close(terms["negative_uniform"], losses.uniform(model(images * 0)))
    torch.testing.assert_close(terms["diversity_weights"], model.blocks[-1].attn.qkv.weight.square().sum())


@pytest.mark.parametrize(("view", "message"), [("rotat", "Closest: rotate"), ("missing.py:view", "missing.py")])
def test_unresolvable_view_is_rejected_on_construction(view, message):
    with pytest.raises(InputError, match=message):
        Objective(create_tiny_model("plain"), negative={"views": view})


@pytest.mark.parametrize("location", ["failing_plugin.py", "failing_plugin"])
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("{}['setting']", "KeyError: 'setting'"),
        ("(1).missing", "AttributeError: 'int' object"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_error_in_plugin_code_is_reported_as_itself(location, statement, message, tmp_path, monkeypatch):
    (tmp_path / "failing_plugin.py").write_text(f"{PLUGIN_SOURCE}\n{statement}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=message):
        resolve_function(f"{location}:zero_images", {}, "view")


@pytest.mark.parametrize("name", ["math:missing", "math:pi"])
def test_name_that_is_no_function_is_rejected(name):
    with pytest.raises(InputError, match="math does not define the function"):
        resolve_function(name, {}, "view")
