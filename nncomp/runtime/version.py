"""The release, which each artifact records."""

__version__ = "0.2.0"
