"""Loads models, finds and proves their heads, and cuts them. No other package knows families."""
