import pytest

from vitproof import InputError
from vitproof.config.fields import get_setting_specs, get_setting_values
from vitproof.config.identity import get_run_identity
from vitproof.config.recipes import RECIPES, resolve_recipe
from vitproof.config.schema import Recipe
from vitproof.config.yaml_io import format_yaml

# A non-default value of a conditional setting, and the overrides under which a recipe uses it.
CONDITIONAL_SETTINGS = [
    ("negative.weight", 2.0, {"negative.loss": "l2"}),
    ("negative.views", ("shuffle",), {"negative.loss": "uniform"}),
    ("negative.temperature", 0.5, {"negative.loss": "contrastive"}),
    ("negative.infill_rates", (0.5,), {"negative.loss": "uniform", "negative.views": ["infill"]}),
    ("diversity.within_layers", (1,), {"diversity.within": 0.5}),
    ("diversity.patch_head", "shared", {"diversity.preset": "auto"}),
    ("primitives.share", 0.5, {"augment.policy": "primitives"}),
    ("augment.severity", 5, {"augment.policy": "augmix"}),
    ("augment.magnitude", 5, {"augment.policy": "randaugment"}),
    ("mixing.probability", 0.5, {"mixing.mixup_alpha": 0.2}),
    ("ramp", 0.5, {"negative.loss": "uniform"}),
]
KEYS_USED_BY_RECIPE = {
    "plain": set(),
    "randaugment": {"augment.magnitude"},
    "augmix": {"augment.severity"},
    "negative": {"negative.weight", "negative.views", "ramp"},
    "diverse": {"diversity.within_layers", "diversity.patch_head", "mixing.probability", "ramp"},
    "robust": {"primitives.share"},
}


def resolve_yaml(directory, text, **overrides):
    (directory / "recipe.yaml").write_text(text, encoding="utf-8")
    return resolve_recipe(directory / "recipe.yaml", overrides)


def test_overrides_take_precedence_over_the_file_and_the_file_over_the_named_recipe(tmp_path):
    text = "\ufeffrecipe: negative\nlr: 1e-4\nepochs: 3\nnegative:\n  tiles: [16, 32]\n"
    recipe = resolve_yaml(tmp_path, text, epochs="7")
    assert (recipe.lr, recipe.epochs, recipe.negative.tiles, recipe.negative.loss) == (1e-4, 7, (16, 32), "uniform")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("epoch: 3", "Unknown setting 'epoch'. Closest: epochs"),
        ("negative:\n  lambda: 1", "Unknown setting 'negative.lambda'"),
        ("negative: uniform", "section with the keys negative.loss"),
        ("epochs: 2.5", "'epochs' must be an integer"),
        ("epochs: 0", "at least 1"),
        ("lr: .nan", "'lr' must be"),
        ("lr: 0,001", "'lr' must be a number"),
        ("seed:", "'seed' must be"),
        ("negative:\n  loss: l1", "one of none, uniform"),
        ("epochs: 1\nepochs: 2", "set twice"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("- epochs", "setting: value"),
        ("epochs: [", "not valid YAML"),
        ("recipe: robst", "Closest: robust"),
        ("recipe: negative\ntrain_on_views: true", "--recipe plain"),
        ("recipe: plain\nsearch: negative.weight=1,2", "does not use"),
        ("recipe: plain\nnegative:\n  weight: 2", "negative.weight=2.0 has no effect"),
        ("head: keep\nfit_head: true", "fit_head=True has no effect"),
        ("search: lr=1e-4,fast", "'lr' must be a number"),
        pytest.param("#" * 100_001, "limit", id="too large"),
    ],
)
def test_invalid_file_is_refused_with_the_cause(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_yaml(tmp_path, text)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("key", "value", "enabling_overrides"), CONDITIONAL_SETTINGS)
def test_non_default_value_is_refused_unless_the_recipe_uses_it(name, key, value, enabling_overrides):
    assert get_setting_values(resolve_recipe(name, {key: value} | enabling_overrides))[key] == value
    assert resolve_recipe(name, {key: get_setting_specs(Recipe)[key].default}) == resolve_recipe(name)
    if key in KEYS_USED_BY_RECIPE[name]:
        assert get_setting_values(resolve_recipe(name, {key: value}))[key] == value
    else:
        with pytest.raises(InputError, match=f"recipe '{name}' does not use {key}. It requires"):
            resolve_recipe(name, {key: value})


@pytest.mark.parametrize("name", RECIPES)
def test_complete_recipe_file_loads(tmp_path, name):
    expected = resolve_recipe(name)
    assert resolve_yaml(tmp_path, format_yaml(expected)) == expected


def test_recipe_file_of_a_run_loads_with_values_that_it_ignores(tmp_path, trained_run):
    (tmp_path / "request.json").write_bytes((trained_run.directory / "request.json").read_bytes())
    text = (trained_run.directory / "recipe.yaml").read_text().replace("  weight: 1.0", "  weight: 2.0")
    assert resolve_yaml(tmp_path, text).negative.weight == 2
    with pytest.raises(InputError, match=r"augment\.severity=5 has no effect"):
        resolve_yaml(tmp_path, text, augment={"severity": 5})


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"pretrained": False, "fit_head": True}, "pretrained weights"),
        ({"pretrained": False, "interpolate": 0.5}, "pretrained weights"),
        ({"primitives.kinds": []}, "is empty"),
        ({"negative.weight": 2}, r"negative\.weight=2\.0 has no effect.*requires a negative\.loss, such as uniform"),
    ],
)
def test_inconsistent_settings_are_rejected(settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_recipe("robust", settings)


def test_setting_is_active_if_search_enables_its_method():
    policy_search = resolve_recipe("plain", {"search": "augment.policy=none,primitives", "primitives.share": 0.2})
    assert get_run_identity(policy_search)["primitives.share"] == 0.2
    loss_search = resolve_recipe("robust", {"search": "negative.loss=uniform,l2", "negative.weight": 2})
    assert loss_search.negative.weight == 2


def test_override_may_disable_a_method_that_the_file_configures(tmp_path):
    recipe = resolve_yaml(tmp_path, "recipe: negative\nnegative: {views: [shuffle]}", negative={"loss": "none"})
    assert recipe.negative.loss == "none"


def test_empty_recipe_key_means_the_default_recipe(tmp_path):
    assert resolve_yaml(tmp_path, "recipe:\nepochs: 2") == resolve_recipe("robust", {"epochs": 2})
