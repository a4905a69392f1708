"""Which settings have an effect on a run, and therefore identify it."""

import dataclasses
from typing import Any

from vitproof.config.fields import get_setting_specs, get_setting_values, replace_values
from vitproof.config.schema import Recipe
from vitproof.config.search import expand_search, get_search_key


def find_inactive_keys(recipe: Recipe) -> set[str]:
    """Return the keys of the settings that `recipe` ignores in every trial of its search."""
    trials = expand_search(recipe)
    return {
        key
        for key, spec in get_setting_specs(Recipe).items()
        if spec.requires and not any(spec.requires.is_met(trial.recipe) for trial in trials)
    }


def get_result_settings(config: object) -> dict[str, Any]:
    """Return the settings of `config` that are not runtime-only, by dotted key."""
    config_class: type = type(config)
    specs = get_setting_specs(config_class)
    return {key: value for key, value in get_setting_values(config).items() if not specs[key].runtime_only}


def get_run_identity(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that two runs must have in common to be the same run, by dotted key.

    Runtime-only settings are omitted. Inactive ones have their default value, and are omitted from the search.
    """
    specs, inactive_keys = get_setting_specs(Recipe), find_inactive_keys(recipe)
    search = tuple(entry for entry in recipe.search if get_search_key(entry) not in inactive_keys)
    return get_result_settings(recipe) | {key: specs[key].default for key in inactive_keys} | {"search": search}


def differ_only_by_seed(first: Recipe, second: Recipe) -> bool:
    """Return whether `first` and `second` have the same identity apart from `seed`."""
    return get_run_identity(dataclasses.replace(first, seed=second.seed)) == get_run_identity(second)


def merge_runtime_settings(stored_recipe: Recipe, requested_recipe: Recipe) -> Recipe:
    """Return `stored_recipe` with the runtime-only settings of `requested_recipe`."""
    return replace_values(requested_recipe, get_result_settings(stored_recipe))
