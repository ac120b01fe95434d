"""Holds the number of the release, where any module can import it."""

__version__ = "0.3.0"
