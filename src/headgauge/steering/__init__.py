"""Moves a behaviour by shifting a few heads, and builds edits of heads into a model."""
