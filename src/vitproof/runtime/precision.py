"""A decorator that keeps losses and measures out of half precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def upcast_to_float32[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate `function` to run with autocast disabled and its half-precision tensor arguments cast to float32."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.autocast(device.type, enabled=False):
            return function(
                *map(_upcast_argument, args), **{name: _upcast_argument(value) for name, value in kwargs.items()}
            )

    return wrapper


def _upcast_argument(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
