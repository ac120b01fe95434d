"""Cuts heads and neurons out of a model, and defines how the result is stored."""
