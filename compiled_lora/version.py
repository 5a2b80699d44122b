"""The release's number, apart from the package's imports so that any layer may read it."""

__version__ = "0.2.0"
