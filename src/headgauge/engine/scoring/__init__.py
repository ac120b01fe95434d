"""Turns a model's output into metrics, and adds those up over examples."""
