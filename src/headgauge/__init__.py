"""Audit the attention heads of any PyTorch transformer."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Exports are imported on use, so that `--help` and reading results never wait for torch.
_HOMES = {
    "api.models": ("attach", "load"),
    "api.analyses": ("audit", "measure_weights", "flip_gauge", "ablate"),
    "errors": ("HeadgaugeError",),
    "models.architecture": ("Architecture",),
    "results.results": ("Results", "read_results"),
    "results.ablation": ("Ablation",),
    "results.gauge": ("GaugeSweep",),
    "results.geometry": ("Geometry",),
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"headgauge.{home}"), name)
    raise AttributeError(f"module 'headgauge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
