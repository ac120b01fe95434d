"""Changing the weights while the function stays the same."""
