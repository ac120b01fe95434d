"""The release, apart, so that any module can read it."""

__version__ = "0.3.0"
