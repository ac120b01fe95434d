"""Holds the function that pickled transformers models of format 1 call, so it never moves."""

from typing import Any

from headgauge.models.surgery.pruned import pruned_class


def _blank(name: str) -> Any:
    """Returns an empty pruned model or config, which `pickle` then fills."""
    return object.__new__(pruned_class(name))
