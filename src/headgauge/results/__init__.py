"""Frozen results and their file format. Nothing here imports torch."""
