"""Holds the classes that whole pickled models of format 1 name, so this path never moves."""

from headgauge.models.surgery.modeling_pruned import BiasSlicer, ConfigView, EmptyProjection

__all__ = ["BiasSlicer", "ConfigView", "EmptyProjection"]
