"""User-facing exceptions, and helpers that format their messages."""

import textwrap
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An argument, setting or file is invalid. The message names it and the remedy."""


class DivergedError(InputError):
    """A loss or a logit is infinite or NaN."""


def format_exception(error: BaseException) -> str:
    """Return the message of a library's `error` as one sentence of at most 300 characters."""
    return textwrap.shorten(str(error) or type(error).__name__, 300, placeholder=" ...").removesuffix(".") + "."


def format_suggestions(name: str, known_names: Iterable[str]) -> str:
    """Return " Closest: a, b." for up to three `known_names` that resemble `name`, or "" if none does."""
    names_by_key = {known_name.casefold(): known_name for known_name in known_names}
    matches = get_close_matches(name.casefold(), names_by_key, n=3, cutoff=0.5)
    return f" Closest: {', '.join(names_by_key[key] for key in matches)}." if matches else ""


def format_truncated_list(items: Iterable[object], max_items: int = 10) -> str:
    """Join the first `max_items` of `items` with commas, and append the count of the omitted ones."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix
