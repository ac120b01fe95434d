"""Measures what losing heads costs, by sweeps, groups and races."""
