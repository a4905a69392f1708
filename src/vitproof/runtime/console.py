"""Log messages and progress bars. Both go to standard error, which leaves standard output to results.

Modules log to children of the "vitproof" logger. Importing this module gives that logger a default level and a
fallback handler, which prints a record only if the application has configured no handler for it.
"""

import logging
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

_package_logger = logging.getLogger("vitproof")
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def escape_control_characters(text: str, allowed_characters: str = "") -> str:
    """Escape the control characters and surrogates of `text`, except `allowed_characters`.

    This prevents a file or class name from injecting terminal escape sequences.
    """
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") and char not in allowed_characters else char
        for char in text
    )


def silence_logging() -> None:
    """Disable the package's messages and progress bars in this process."""
    _package_logger.setLevel(logging.ERROR)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Print the package's log records exactly once, whichever handlers other libraries add to the root logger."""
    handler, propagate = _MessageHandler(console=_console), _package_logger.propagate
    _package_logger.addHandler(handler)
    _package_logger.propagate = False
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.propagate = propagate


@contextmanager
def show_progress(description: str | None, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar if standard error is a terminal and INFO messages are printed to it.

    Args:
        description: Text before the bar. None hides the bar.
        total: Number of units of work.
        completed: Number of units that are already done.

    Yields:
        A function `advance(count, status="")` that adds `count` units and shows `status` after the bar.
    """
    if description is None or not _console.is_terminal or not _prints_info_messages():
        yield lambda count, status="": None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left {task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=_console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task(escape_control_characters(description), total=total, completed=completed, status="")
        yield lambda count, status="": progress.update(task, advance=count, status=status)


class _MessageHandler(RichHandler):
    """Prints only the message. RichHandler's table layout would wrap long paths and pad lines in log files."""

    @override
    def render(self, *, record: logging.LogRecord, **_: Any) -> Text:
        return Text(escape_control_characters(self.format(record), allowed_characters="\n"))


def _get_effective_handlers() -> list[logging.Handler]:
    return _package_logger.handlers + (logging.root.handlers if _package_logger.propagate else [])


def _prints_info_messages() -> bool:
    """Return whether INFO records go only to this module's console. Another handler would overwrite a progress bar."""
    has_only_own_handlers = all(isinstance(handler, _MessageHandler) for handler in _get_effective_handlers())
    return has_only_own_handlers and _package_logger.isEnabledFor(logging.INFO)


def _install_fallback_handler() -> None:
    handler = _MessageHandler(console=_console)
    handler.addFilter(lambda _: len(_get_effective_handlers()) == 1)
    _package_logger.addHandler(handler)
    if _package_logger.level == logging.NOTSET:
        _package_logger.setLevel(logging.INFO)


_install_fallback_handler()
