"""Expansion of a recipe's `search` entries into trials."""

import dataclasses
import itertools
from typing import NamedTuple

from vitproof.config.fields import apply_overrides
from vitproof.config.schema import Recipe
from vitproof.errors import InputError

DATA_SPLIT_KEYS = ("val_share", "split_seed", "skip_unreadable", "group", "bit_depth")
"""The settings that determine the training and validation images."""


class Trial(NamedTuple):
    """One point of a search grid: the searched values by key, and the resulting recipe."""

    overrides: dict[str, str]
    recipe: Recipe


def get_search_key(entry: str) -> str:
    """Return the normalized key of the search `entry` "KEY=A,B,C"."""
    return entry.partition("=")[0].replace("-", "_")


def expand_search(recipe: Recipe) -> list[Trial]:
    """Return a trial for each combination of the values in `recipe.search`, or one trial if it is empty.

    Raises:
        InputError: If an entry is malformed, names a setting that cannot be searched, or has an invalid value.
    """
    grid = {}
    for entry in recipe.search:
        key, _, values = entry.partition("=")
        if not values:
            raise InputError(f"search takes entries KEY=A,B,C, such as negative.weight=0.5,1,1.5, not '{entry}'.")
        if get_search_key(entry) in ("search", "recipe", *DATA_SPLIT_KEYS):
            raise InputError(f"'{key}' cannot be searched: all trials use one recipe and one validation set.")
        grid[key] = [value.strip() for value in values.split(",")]
    base_recipe = dataclasses.replace(recipe, search=())
    combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [Trial(overrides, apply_overrides(base_recipe, overrides)) for overrides in combinations]
