"""Deferral of SIGINT and SIGTERM until the current step has finished and can be checkpointed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the number of the pending signal, or 0. A second signal takes effect at once."""
    pending_signal = 0

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal pending_signal
        if pending_signal:
            raise_signal_exception(signal_number)
        pending_signal = signal_number

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield lambda: pending_signal
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def raise_signal_exception(signal_number: int) -> NoReturn:
    """Raise KeyboardInterrupt for SIGINT, and otherwise SystemExit with the code 128 + `signal_number`."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
