"""Resolution of the function names in a recipe to built-in functions or to plugins in user code."""

import functools
import hashlib
import importlib
import inspect
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from vitproof.config.schema import Recipe
from vitproof.errors import InputError, format_suggestions


def resolve_function(
    name: str, builtin_functions: Mapping[str, Callable[..., Tensor]], category: str
) -> Callable[..., Tensor]:
    """Return the function that `name` refers to.

    Args:
        name: A key of `builtin_functions`, `file.py:function` or `package.module:function`.
        builtin_functions: The built-in functions by name.
        category: The function's role in error messages, such as "view" or "measure".

    Raises:
        InputError: If `name` is unknown, or if its file, module or function cannot be loaded.
    """
    if name in builtin_functions:
        return builtin_functions[name]
    location, separator, function_name = name.rpartition(":")
    if not separator:
        raise InputError(
            f"Unknown {category} '{name}'.{format_suggestions(name, builtin_functions)} "
            f"Use {', '.join(builtin_functions)} or file.py:function."
        )
    try:
        if location.endswith(".py"):
            path = Path(location).resolve()
            module = _execute_file(path, path.stat().st_mtime_ns)
        else:
            module = importlib.import_module(location)
    except Exception as error:  # The plugin's top-level code can raise anything.
        raise InputError(
            f"Cannot load {category} '{name}': {type(error).__name__}: {error}. "
            f"Check that {location} exists and can be imported."
        ) from error
    function = functools.reduce(lambda parent, key: getattr(parent, key, None), function_name.split("."), module)
    if not callable(function):
        raise InputError(
            f"Cannot load {category} '{name}': {location} does not define the function '{function_name}'. "
            "Check the function name."
        )
    return function


def compute_plugin_hashes(recipe: Recipe) -> dict[str, str]:
    """Return the hash of the source file of each plugin in `recipe`, by plugin name.

    The hashes are part of a run's identity, so editing a plugin makes a different run. Plugins without a source file
    are omitted.

    Raises:
        InputError: If a plugin cannot be loaded.
    """
    function_names = (
        *recipe.negative.views,
        recipe.diversity.within_measure,
        recipe.diversity.across_measure,
        recipe.diversity.attention_measure,
        recipe.diversity.weights_measure,
    )
    plugins = {name: inspect.unwrap(resolve_function(name, {}, "function")) for name in function_names if ":" in name}
    paths = {name: Path(plugin.__code__.co_filename) for name, plugin in plugins.items() if inspect.isfunction(plugin)}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for name, path in paths.items() if path.is_file()}


@functools.cache
def _execute_file(path: Path, mtime_ns: int) -> Any:
    """Execute `path` and return its globals. `mtime_ns` is only a cache key, so a modified file is executed again."""
    return SimpleNamespace(**runpy.run_path(str(path)))
