"""Distribution of the settings of `harden` over its recipes and its audits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vitproof.config import prerequisites
from vitproof.config.fields import (
    apply_overrides,
    get_setting_specs,
    get_setting_values,
    normalize_overrides,
    replace_values,
)
from vitproof.config.identity import find_inactive_keys
from vitproof.config.recipes import RecipeSource, merge_recipe, resolve_recipe
from vitproof.config.schema import AuditConfig, Recipe
from vitproof.config.search import DATA_SPLIT_KEYS, get_search_key
from vitproof.errors import InputError

DEFAULT_RECIPES = ("plain", "robust")
AUDIT_ONLY_KEYS = tuple(key for key in get_setting_specs(AuditConfig) if key not in get_setting_specs(Recipe))

_KEYS_SHARED_WITH_AUDITS = ("device", "precision", "batch_size", "workers", "bit_depth", "skip_unreadable", "group")
# No override enables one of these methods in a recipe that lacks it, so that the baseline is not changed.
_METHOD_SECTIONS = {"negative": prerequisites.NEGATIVE_VIEWS, "diversity": prerequisites.DIVERSITY}


class HardenConfig(NamedTuple):
    """The recipes by name, with the baseline first; the seeds of each recipe; and the settings of every audit."""

    recipes: dict[str, Recipe]
    seeds: list[int]
    audit: AuditConfig


def resolve_harden_config(
    sources: Sequence[RecipeSource], seeds: Sequence[int] | None, settings: Mapping[str, Any]
) -> HardenConfig:
    """Resolve the recipes in `sources` and the audit settings. Each of `settings` applies to the recipes that use it.

    Raises:
        InputError: If a setting is invalid or unused, or if the recipes or `seeds` cannot form a comparison.
    """
    overrides = normalize_overrides(settings)
    if "recipe" in overrides:
        raise InputError("The setting 'recipe' would make every recipe the same. Pass the file to --recipes instead.")
    audit_overrides = {key: overrides.pop(key) for key in AUDIT_ONLY_KEYS if key in overrides}
    recipes = _resolve_recipes(sources, overrides)
    if len(recipes) < 2:
        raise InputError("harden compares at least two recipes, such as --recipes plain robust. For one, use train.")
    for key in DATA_SPLIT_KEYS:
        if len({getattr(recipe, key) for recipe in recipes.values()}) > 1:
            raise InputError(f"The recipes disagree on {key}, so they would not be scored on the same images.")

    baseline = next(iter(recipes.values()))
    if seeds is not None and "seed" in overrides:
        raise InputError("Pass --seed or --seeds, not both.")
    parsed_seeds = (
        [baseline.seed] if seeds is None else [apply_overrides(baseline, {"seed": seed}).seed for seed in seeds]
    )
    if not parsed_seeds or len(set(parsed_seeds)) < len(parsed_seeds):
        raise InputError(f"--seeds must be distinct integers, not {parsed_seeds}.")

    audit_config = share_settings_with_audit(baseline, apply_overrides(AuditConfig(), audit_overrides))
    return HardenConfig(recipes, parsed_seeds, audit_config)


def share_settings_with_audit(baseline: Recipe, audit_config: AuditConfig) -> AuditConfig:
    """Return `audit_config` with the runtime and data settings of the `baseline` recipe."""
    return replace_values(audit_config, {key: getattr(baseline, key) for key in _KEYS_SHARED_WITH_AUDITS})


def _resolve_recipes(sources: Sequence[RecipeSource], overrides: Mapping[str, Any]) -> dict[str, Recipe]:
    parsed_overrides = apply_overrides(Recipe(), overrides)
    recipes: dict[str, Recipe] = {}
    used_keys: set[str] = set()
    for source in sources:
        name = source.recipe if isinstance(source, Recipe) else Path(source).stem
        if name in recipes:
            raise InputError(f"Two recipes are named '{name}'.")
        base_recipe, _ = merge_recipe(source, {})
        keys = _find_applicable_keys(base_recipe, overrides, parsed_overrides.search)
        recipes[name] = resolve_recipe(source, _select_overrides(base_recipe, overrides, parsed_overrides.search, keys))
        used_keys |= keys

    specs = get_setting_specs(Recipe)
    changed_keys = [key for key, value in get_setting_values(parsed_overrides).items() if value != specs[key].default]
    for key in (*changed_keys, *map(get_search_key, parsed_overrides.search)):
        if key in specs and key not in used_keys:
            raise InputError(f"{key} has no effect, because none of these recipes uses it: {', '.join(recipes)}.")
    return recipes


def _find_applicable_keys(base_recipe: Recipe, overrides: Mapping[str, Any], search: Sequence[str]) -> set[str]:
    """Return the keys of `overrides` and `search` that have an effect on `base_recipe` once they are applied."""
    shared_overrides = {key: value for key, value in overrides.items() if key.split(".")[0] not in _METHOD_SECTIONS}
    recipe = apply_overrides(base_recipe, shared_overrides)
    disabled_prefixes = tuple(
        f"{section}." for section, method in _METHOD_SECTIONS.items() if not method.is_met(recipe)
    )
    keys = {key for key in (*overrides, *map(get_search_key, search)) if not key.startswith(disabled_prefixes)}
    return keys - find_inactive_keys(
        apply_overrides(base_recipe, _select_overrides(base_recipe, overrides, search, keys))
    )


def _select_overrides(
    base_recipe: Recipe, overrides: Mapping[str, Any], search: Sequence[str], keys: set[str]
) -> dict[str, Any]:
    """Restrict `overrides` and `search` to `keys`. The search entries extend those of `base_recipe`."""
    search_entries = (*base_recipe.search, *(entry for entry in search if get_search_key(entry) in keys))
    return {key: value for key, value in overrides.items() if key in keys} | {"search": search_entries}
