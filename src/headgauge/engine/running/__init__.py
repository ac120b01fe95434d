"""Holds the runner, the shortcuts that make it fast, and the checks that keep it right."""
