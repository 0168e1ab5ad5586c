"""A model compiled by itself, where a step cannot be captured: on several workers, or on an unusual device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fe.backend._torch import private


def compiled_alone(model: Any) -> Callable[..., Any]:
    """`model` under `torch.compile`, whose cache holds the compiled code."""
    compiled = _compiled_call()

    def call(*args: Any, **kwargs: Any) -> Any:
        with private.compiler_settings():
            return compiled(model, *args, **kwargs)

    return call


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    return torch.compile(lambda model, *args, **kwargs: model(*args, **kwargs))
