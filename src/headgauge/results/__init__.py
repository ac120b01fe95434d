"""Defines the frozen results and their file format. Nothing here imports torch."""
