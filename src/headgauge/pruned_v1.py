"""Holds what the code in pruned folders of format 1 imports, so this path never moves."""

from headgauge.models.surgery.pruned import pruned_class

__all__ = ["pruned_class"]
