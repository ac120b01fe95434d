"""Choosing heads to remove, and repairing what is left."""
