"""The named recipes, and the resolution of a name or a YAML file plus overrides into a validated recipe."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vitproof.config.fields import apply_overrides, get_setting_specs, get_setting_values, normalize_overrides
from vitproof.config.identity import find_inactive_keys
from vitproof.config.schema import DEFAULT_RECIPE, ModelConfig, Recipe
from vitproof.config.search import expand_search, get_search_key
from vitproof.config.yaml_io import read_yaml
from vitproof.errors import InputError, format_suggestions

RECIPES: dict[str, dict[str, Any]] = {
    "plain": {},
    "randaugment": {"augment.policy": "randaugment"},
    "augmix": {"augment.policy": "augmix"},
    "negative": {"negative.loss": "uniform"},
    "diverse": {
        "diversity.preset": "auto",
        "mixing.mixup_alpha": 0.8,
        "mixing.cutmix_alpha": 1.0,
        "label_smoothing": 0.1,
    },
    "robust": {"augment.policy": "primitives"},
}

RecipeSource = str | os.PathLike[str] | Recipe
"""A recipe name, the path of a YAML file, or a recipe."""


def resolve_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe of `source` with `overrides` applied, after validating it.

    Raises:
        InputError: If a setting is invalid, contradicts another, or has a non-default value that the recipe ignores.
    """
    recipe, explicit_keys = merge_recipe(source, overrides or {})
    for trial in expand_search(recipe):
        _check_consistency(trial.recipe)
    _check_settings_are_active(recipe, explicit_keys)
    return recipe


def merge_recipe(source: RecipeSource, overrides: Mapping[str, Any]) -> tuple[Recipe, list[str]]:
    """Return the recipe of `source` with `overrides` applied, and the keys whose values must have an effect.

    Unlike `resolve_recipe`, this checks only the individual values, not their combination.

    Raises:
        InputError: If the recipe name or a key is unknown, the file is unreadable, or a value is invalid.
    """
    overrides = normalize_overrides(overrides)
    if isinstance(source, Recipe):
        return apply_overrides(source, overrides), list(overrides)
    is_file = is_recipe_file(source)
    file_settings = normalize_overrides(read_yaml(Path(source))) if is_file else {"recipe": source}
    name = file_settings.get("recipe") or overrides.get("recipe", DEFAULT_RECIPE)
    if overrides.get("recipe", name) != name:
        raise InputError(f"{source} describes recipe '{name}'. Omit --recipe, or edit the file.")
    if not isinstance(name, str) or name not in RECIPES:
        hint = format_suggestions(str(name), RECIPES)
        raise InputError(f"Unknown recipe '{name}'.{hint} Use a YAML file or one of {', '.join(RECIPES)}.")
    base_recipe = apply_overrides(Recipe(), RECIPES[name] | file_settings | {"recipe": name})
    # An override may disable a method that the file configures, so only the values that the file itself ignores count.
    is_checked = is_file and not _is_recipe_of_run(Path(source))
    ignored_keys = find_inactive_keys(base_recipe) if is_checked else set()
    return apply_overrides(base_recipe, overrides), [*(key for key in file_settings if key in ignored_keys), *overrides]


def is_recipe_file(source: str | os.PathLike[str]) -> bool:
    """Return whether `source` is the path of a YAML file, rather than a recipe name."""
    return not isinstance(source, str) or source.lower().endswith((".yaml", ".yml"))


def parse_model_arguments(config: ModelConfig) -> dict[str, Any]:
    """Return the keyword arguments of the architecture, from `config.model_args` and a recipe's `drop_path`.

    Raises:
        InputError: If an entry is not KEY=VALUE, or its key is reserved.
    """
    drop_path = config.drop_path if isinstance(config, Recipe) else 0
    arguments: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
    for entry in config.model_args:
        key, _, value = entry.partition("=")
        # timm would unpickle `checkpoint_path`. The other reserved keys have settings of their own.
        if not value or key.startswith(("checkpoint", "pretrained")) or key in ("num_classes", "img_size"):
            raise InputError(
                f"model_args takes KEY=VALUE arguments of the architecture, such as depth=24, not '{entry}'."
            )
        try:
            arguments[key] = json.loads(value.lower())
        except ValueError:
            arguments[key] = value
    return arguments


def _is_recipe_of_run(path: Path) -> bool:
    """Return whether `path` was written by a run. Such a file may hold values that only other search trials used."""
    return path.name == "recipe.yaml" and path.with_name("request.json").is_file()


def _check_settings_are_active(recipe: Recipe, explicit_keys: Iterable[str]) -> None:
    """Raise InputError if a setting that `recipe` ignores is searched, or explicitly set to a non-default value."""
    specs, values, inactive_keys = get_setting_specs(Recipe), get_setting_values(recipe), find_inactive_keys(recipe)
    descriptions = {key: f"{key}={values[key]}" for key in explicit_keys if values[key] != specs[key].default}
    descriptions |= {get_search_key(entry): f"search {entry}" for entry in recipe.search}
    for key, description in descriptions.items():
        if key in inactive_keys and (prerequisite := specs[key].requires):
            raise InputError(
                f"{description} has no effect, because recipe '{recipe.recipe}' does not use {key}. "
                f"It requires {prerequisite.description}."
            )


def _check_consistency(recipe: Recipe) -> None:
    negative = recipe.negative
    if recipe.train_on_views and negative.loss != "none":
        raise InputError(
            f"train_on_views trains on the views that negative.loss={negative.loss} penalizes. "
            "Use it with --recipe plain."
        )
    if not negative.views and (recipe.train_on_views or negative.loss in ("uniform", "l2")):
        raise InputError("negative.views is empty. Only negative.loss=contrastive works without views.")
    if not negative.infill_rates or negative.tiles == ():
        raise InputError("negative.tiles and negative.infill_rates require at least one value each.")
    for key in ("within_layers", "across_layers", "attention_blocks", "weights_blocks", "matrices"):
        if getattr(recipe.diversity, key) == ():
            raise InputError(f"diversity.{key} is empty. To disable a term, set its weight to 0.")
    if not recipe.primitives.kinds:
        raise InputError("primitives.kinds is empty. To train without primitives, use --augment.policy none.")
    if not recipe.pretrained and (recipe.fit_head or recipe.interpolate):
        raise InputError("fit_head and interpolate require pretrained weights, but pretrained=false.")
    if recipe.batch_size and recipe.images_per_class and recipe.images_per_class > recipe.batch_size:
        raise InputError(f"images_per_class={recipe.images_per_class} cannot exceed batch_size={recipe.batch_size}.")
