"""Applies gauges: changes to the weights under which the model computes the same function."""
