"""Reads and sets how a tokenizer truncates and pads. It keeps its last call's way, and saves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def limits_of(tokenizer: Any) -> tuple[Any, Any]:
    """Returns how a tokenizer is set to truncate and to pad."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (None, None) if backend is None else (backend.truncation, backend.padding)


@contextmanager
def cutting_texts_as(tokenizer: Any, limits: Any) -> Iterator[None]:
    """Sets the `limits`, and on exit puts back those that the tokenizer had."""
    backend = getattr(tokenizer, "backend_tokenizer", None)

    def set_limits(truncation: Any, padding: Any) -> None:
        if backend is not None:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
            backend.enable_padding(**padding) if padding else backend.no_padding()

    before = limits_of(tokenizer)
    set_limits(*limits)
    try:
        yield
    finally:
        set_limits(*before)
