"""Draws results for the terminal, the browser and papers. Nothing here imports torch."""
