"""Measures the quality, size and speed of a model before and after pruning."""
