import pytest

from vitproof import InputError
from vitproof.config.harden import resolve_harden_config
from vitproof.config.recipes import resolve_recipe


def test_method_settings_do_not_reach_the_baseline():
    settings = {
        "negative.loss": "l2",
        "augment.policy": "augmix",
        "search": ["negative.weight=1,2", "lr=1,2"],
        "limit": 5,
    }
    config = resolve_harden_config(["plain", "negative"], None, settings)
    actual = [(recipe.negative.loss, recipe.augment.policy, len(recipe.search)) for recipe in config.recipes.values()]
    assert actual == [("none", "augmix", 1), ("l2", "augmix", 2)]
    assert (config.seeds, config.audit.limit) == ([0], 5)


def test_each_setting_reaches_exactly_the_recipes_that_use_it():
    expected_overrides = {
        "plain": {},
        "augmix": {"augment.severity": 5},
        "negative": {"negative.loss": "contrastive", "negative.temperature": 0.5, "ramp": 0.2},
        "diverse": {"diversity.across": 0, "mixing.probability": 0.5, "ramp": 0.2},
        "robust": {"primitives.share": 0.5},
    }
    settings = {key: value for overrides in expected_overrides.values() for key, value in overrides.items()}
    actual = resolve_harden_config(list(expected_overrides), None, settings | {"epochs": 2}).recipes
    assert actual == {
        name: resolve_recipe(name, overrides | {"epochs": 2}) for name, overrides in expected_overrides.items()
    }


@pytest.mark.parametrize(
    "settings", [{"negative.loss": "l2"}, {"augment.magnitude": 5}, {"search": "primitives.share=0.5,1"}]
)
def test_setting_that_no_recipe_uses_is_refused(settings):
    with pytest.raises(InputError, match="none of these recipes"):
        resolve_harden_config(["plain", "augmix"], None, settings)


def test_override_enables_a_setting_in_a_recipe_file(tmp_path):
    (tmp_path / "custom.yaml").write_text("recipe: negative\nnegative: {temperature: 0.5}")
    config = resolve_harden_config(["plain", tmp_path / "custom.yaml"], None, {"negative.loss": "contrastive"})
    assert (config.recipes["custom"].negative.loss, config.recipes["custom"].negative.temperature) == (
        "contrastive",
        0.5,
    )


def test_harden_applies_each_setting_only_to_recipes_that_use_it():
    settings = {"ramp": 0.3, "fit_head": True, "search": ["primitives.share=0.5,1", "lr=1e-4,1e-3"]}
    recipes = resolve_harden_config(["plain", "negative", "robust"], None, settings).recipes
    actual = [(recipe.ramp, recipe.fit_head, len(recipe.search)) for recipe in recipes.values()]
    assert actual == [(0, True, 1), (0.3, True, 1), (0, True, 2)]


def test_setting_is_active_if_override_enables_its_method():
    settings = {"augment.policy": "primitives", "primitives.share": 0.2}
    recipes = resolve_harden_config(["plain", "negative"], None, settings).recipes
    assert recipes["plain"].primitives.share == 0.2


def test_views_apply_to_every_recipe_that_trains_on_them():
    config = resolve_harden_config(["plain", "robust"], None, {"train_on_views": True, "negative.views": "shuffle"})
    assert [recipe.negative.views for recipe in config.recipes.values()] == [("shuffle",), ("shuffle",)]
