"""The version that exported files name as their producer's."""

__version__ = "0.1.0"
